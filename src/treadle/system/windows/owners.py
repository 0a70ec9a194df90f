"""Who this process is, and whose a file is, as security identifiers (SIDs)."""

import sys

assert sys.platform == "win32"

import ctypes
from ctypes.wintypes import BOOL, DWORD, LPVOID
from functools import cache

from treadle.system.windows import api

_TOKEN_USER, _TOKEN_OWNER = 1, 4
_OWNER_SECURITY_INFORMATION = 1
# A SID has at most 68 bytes, and comes after a header.
_BUFFER_BYTES = 256


def user() -> bytes:
    return _of_this_process(_TOKEN_USER)


def is_own(handle: int) -> bool:
    """What an elevated process creates belongs to the group of administrators, and not to its user."""
    security, owner = ctypes.create_string_buffer(_BUFFER_BYTES), LPVOID()
    api.GetKernelObjectSecurity(handle, _OWNER_SECURITY_INFORMATION, security, _BUFFER_BYTES, ctypes.byref(DWORD()))
    api.GetSecurityDescriptorOwner(security, ctypes.byref(owner), ctypes.byref(BOOL()))
    return bool(owner) and _sid_at(owner) in (user(), _of_this_process(_TOKEN_OWNER))


@cache
def _of_this_process(kind: int) -> bytes:
    answer = ctypes.create_string_buffer(_BUFFER_BYTES)
    api.GetTokenInformation(api.CURRENT_PROCESS_TOKEN, kind, answer, _BUFFER_BYTES, ctypes.byref(DWORD()))
    return _sid_at(LPVOID.from_buffer(answer))


def _sid_at(address: LPVOID) -> bytes:
    return ctypes.string_at(address, api.GetLengthSid(address))
