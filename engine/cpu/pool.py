"""The CPU's activation pool, which pool.cpp implements. It arrives with the first graph that is loaded."""

import ctypes

_library: ctypes.CDLL | None = None


def exists() -> bool:
    return _library is not None


def adopt(library: ctypes.CDLL) -> None:
    global _library
    library.kiln_pool_bytes.restype = library.kiln_pool_release.restype = ctypes.c_int64
    _library = library


def enter() -> ctypes.CDLL | None:
    """Large tensors that this thread makes come from the pool, until `leave` is given the result."""
    library = _library
    if library:
        library.kiln_pool_enter()
    return library


def leave(library: ctypes.CDLL | None) -> None:
    if library:
        library.kiln_pool_leave()


def size() -> int:
    return _library.kiln_pool_bytes() if _library else 0


def release() -> int:
    """Gives the pool's memory back to the operating system, and returns how much that was."""
    return _library.kiln_pool_release() if _library else 0
