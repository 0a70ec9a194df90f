"""Makes a fork wait for the step in progress. A lock that another thread held would stay locked in the child."""

import threading
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from treadle.system import processes

_locks: weakref.WeakKeyDictionary[object, tuple[AbstractContextManager[Any], ...]] = weakref.WeakKeyDictionary()
_registry_lock = threading.RLock()
_held = ExitStack()


def hold_across_forks(owner: object, *locks: AbstractContextManager[Any]) -> None:
    """For as long as `owner` lives, a fork takes these locks first, and both processes release them afterwards.

    Later owners' locks are taken first. That is the order of a step, since an engine is made after its ranks and locks
    itself before them.
    """
    with _registry_lock:
        _locks[owner] = locks


def _take_all() -> None:
    _registry_lock.acquire()
    for locks in reversed(list(_locks.values())):
        for lock in locks:
            _held.enter_context(lock)


def _release_all() -> None:
    _held.close()
    _registry_lock.release()


processes.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
