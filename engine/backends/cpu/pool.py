"""The CPU's activation pool, which pool.cpp implements. It arrives with the first graph that is loaded."""

import ctypes

_library: ctypes.CDLL | None = None


def exists() -> bool:
    return _library is not None


def adopt(library: ctypes.CDLL) -> None:
    global _library
    library.kiln_pool_bytes.restype = library.kiln_pool_release.restype = ctypes.c_int64
    _library = library


class Serving:
    """Inside, large tensors that this thread makes come from the pool."""

    __slots__ = ("_library",)

    def __enter__(self) -> None:
        self._library = _library
        if self._library:
            self._library.kiln_pool_enter()

    def __exit__(self, *exception: object) -> None:
        if self._library:
            self._library.kiln_pool_leave()


def size() -> int:
    return _library.kiln_pool_bytes() if _library else 0


def release() -> int:
    """Gives the pool's memory back to the operating system, and returns how much that was."""
    return _library.kiln_pool_release() if _library else 0
