"""The functions of Windows that Python does not offer. Each raises OSError if it fails."""

import sys

assert sys.platform == "win32"

import ctypes
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, INT, LPCWSTR, LPVOID, LPWSTR
from typing import Any

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)
_INVALID_HANDLE = HANDLE(-1).value


def _declare(function: Any, result: type, *parameters: type) -> Callable[..., int]:
    function.restype, function.argtypes = result, parameters

    def call(*arguments: object) -> int:
        value: int | None = function(*arguments)
        if not value or value == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    return call


# They stand for whichever thread or process uses them.
CURRENT_THREAD, CURRENT_PROCESS_TOKEN = -2, -4

CloseHandle = _declare(_kernel.CloseHandle, BOOL, HANDLE)
CreateFile = _declare(_kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
DeviceIoControl = _declare(_kernel.DeviceIoControl, BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID)
GetFileInformation = _declare(_kernel.GetFileInformationByHandleEx, BOOL, HANDLE, INT, LPVOID, DWORD)
GetFinalPathName = _declare(_kernel.GetFinalPathNameByHandleW, DWORD, HANDLE, LPWSTR, DWORD, DWORD)
GetThreadTimes = _declare(_kernel.GetThreadTimes, BOOL, HANDLE, LPVOID, LPVOID, LPVOID, LPVOID)
LockFile = _declare(_kernel.LockFile, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD)
OpenThread = _declare(_kernel.OpenThread, HANDLE, DWORD, BOOL, DWORD)
SetEndOfFile = _declare(_kernel.SetEndOfFile, BOOL, HANDLE)
SetThreadPriority = _declare(_kernel.SetThreadPriority, BOOL, HANDLE, INT)
UnlockFile = _declare(_kernel.UnlockFile, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD)

GetKernelObjectSecurity = _declare(_security.GetKernelObjectSecurity, BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
GetSecurityDescriptorOwner = _declare(_security.GetSecurityDescriptorOwner, BOOL, LPVOID, LPVOID, LPVOID)
GetTokenInformation = _declare(_security.GetTokenInformation, BOOL, HANDLE, INT, LPVOID, DWORD, LPVOID)
GetLengthSid = _declare(_security.GetLengthSid, DWORD, LPVOID)
