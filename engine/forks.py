"""Locks and state that survive a fork. The child has only the thread that forked, and what the others held."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_PATIENCE_S = 5

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: list[Any] = []
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_forking = threading.local()


def new_lock(delays_fork: bool = False) -> "threading.RLock":
    """One that is free in the child. A fork waits a while for one that guards work which no reset can repair."""
    return adopt(threading.RLock(), delays_fork)


def adopt(lock: "threading.RLock", delays_fork: bool) -> "threading.RLock":
    _locks.add(lock)
    if delays_fork:
        _awaited.append(lock)
    return lock


def reset_in_child(owner: Any, reset: Callable[[Any], None]) -> None:
    """`reset` is given the owner, and must not hold it."""
    _resets[owner] = reset


def free(lock: Any) -> None:
    """In the child. A reentrant lock that the forking thread holds stays held, since that thread will release it."""
    if lock.acquire(blocking=False):
        lock.release()
    else:
        lock._at_fork_reinit()


def release_all() -> None:
    """For a thread that was cut off, and should hold none by now."""
    for lock in list(_locks):
        while lock._is_owned():
            lock.release()


def _before() -> None:
    _forking.held = []
    _forking.held.extend(lock for lock in _awaited if lock.acquire(timeout=_PATIENCE_S))


def _after() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


def _in_child() -> None:
    _after()
    for lock in list(_locks):
        free(lock)
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
