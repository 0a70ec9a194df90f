"""The cores and the memory of a Mac."""

import sys

assert sys.platform == "darwin"

import ctypes
import os

from treadle.system.desktop import *  # noqa: F403

# From sys/qos.h.
_QOS_CLASS_UTILITY = 0x11


def _setting(name: str) -> int:
    """0 if the kernel has none of that name. It fills only the low half of the value for one of 32 bits."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def usable_cores() -> int:
    """The performance cores. The end of every job would wait for an item on an efficiency core."""
    return _setting("hw.perflevel0.physicalcpu") or _setting("hw.physicalcpu") or 1


def usable_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def yield_to_other_threads() -> None:
    """`nice` would lower the whole process."""
    ctypes.CDLL(None).pthread_set_qos_class_self_np(_QOS_CLASS_UTILITY, 0)
