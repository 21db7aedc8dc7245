"""The automatic cache: one signed file for each entry. Any fault in it reads as a miss."""

import os
import re
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from .. import settings
from ..files import PARTIAL_SUFFIX, write_atomically
from ..report.stats import log
from . import signing
from .locks import locked

# The folder may be one that the user keeps other things in, so only files named like this are ever deleted.
_OWN_FILE = re.compile(
    rf"(f-)?[0-9a-f]{{24}}(-[0-9a-f]{{8}})?-[0-9a-f]{{10}}\.kiln|\.kiln-[0-9a-f]{{12}}{re.escape(PARTIAL_SUFFIX)}"
)
_ABANDONED_AFTER_S = 3600
_warned: set[Path] = set()
# What this process knows of each folder's size, which spares a scan for each small entry.
_sizes: dict[Path, int] = {}


def _files() -> list[os.DirEntry[str]]:
    try:
        with os.scandir(settings.cache_dir()) as entries:
            return [entry for entry in entries if _OWN_FILE.fullmatch(entry.name) and not entry.is_symlink()]
    except OSError:
        return []


class Cache:
    """The entries that code with one fingerprint has made."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint

    def _suffix(self) -> str:
        # Installs with other passes or another key share the folder without overwriting each other.
        return f"-{self._fingerprint}{signing.key_id()[:4]}.kiln"

    def _path(self, name: str) -> Path:
        return settings.cache_dir() / (name + self._suffix())

    def read(self, name: str) -> bytes | None:
        try:
            path = self._path(name)
            data = path.read_bytes()
        except (OSError, signing.SigningKeyError):
            return None
        signature, payload = data[: signing.SIGNATURE_BYTES], data[signing.SIGNATURE_BYTES :]
        if not signing.is_signed(signature, path.name.encode(), payload):
            return None
        with suppress(OSError):
            os.utime(path)
        return payload

    def has(self, name: str) -> bool:
        """It may still be damaged."""
        with suppress(OSError, signing.SigningKeyError):
            return self._path(name).is_file()
        return False

    def is_writable(self) -> bool:
        # A name of its own, since other processes may be asking too.
        self.write(name := secrets.token_hex(12), b"")
        was_written = self.has(name)
        self.remove(name)
        return was_written

    def write(self, name: str, payload: bytes) -> None:
        try:
            path = self._path(name)
            write_atomically(path, signing.sign(path.name.encode(), payload) + payload, durable=False)
        except (OSError, signing.SigningKeyError) as error:
            if settings.cache_dir() not in _warned:
                _warned.add(settings.cache_dir())
                log.warning(
                    "Kiln cannot write its cache (%s), so it will compile again after a restart. "
                    "Free some space, or set KILN_CACHE_DIR to a writable folder.",
                    error,
                )
            return
        limit = settings.cache_bytes()
        _sizes[path.parent] = _sizes.get(path.parent, limit) + signing.SIGNATURE_BYTES + len(payload)
        if payload or _sizes[path.parent] > limit:
            _evict(limit)

    def names(self, prefix: str) -> list[str]:
        try:
            suffix = self._suffix()
        except signing.SigningKeyError:
            return []
        found = (entry.name for entry in _files())
        return sorted(name.removesuffix(suffix) for name in found if name.startswith(prefix) and name.endswith(suffix))

    def remove(self, name: str) -> None:
        with suppress(OSError, signing.SigningKeyError):
            self._path(name).unlink()


def _by_age() -> list[tuple[float, int, str]]:
    listed = []
    for entry in _files():
        with suppress(OSError):
            listed.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(listed)


def size() -> int:
    return sum(size for _, size, _ in _by_age())


def _evict(limit: int) -> int:
    files = _by_age()
    total = sum(size for _, size, _ in files)
    freed = 0
    for used, size, path in files:
        partial = path.endswith(PARTIAL_SUFFIX)
        if time.time() - used > _ABANDONED_AFTER_S if partial else total - freed > limit:
            with suppress(OSError):
                os.unlink(path)
                freed += size
    _sizes[settings.cache_dir()] = total - freed
    return freed


def remove_all(prefix: str) -> None:
    """Whatever code has made them."""
    for entry in _files():
        if entry.name.startswith(prefix):
            with suppress(OSError):
                os.unlink(entry.path)


def clear() -> int:
    """Returns the bytes freed."""
    return _evict(-1)


def building(name: str, keep_waiting: Callable[[], bool]) -> AbstractContextManager[None]:
    """Holds back other processes that want to build the same entry."""
    # A fixed set of lock files, because deleting one safely takes another lock.
    return locked(settings.cache_dir() / "locks" / name[:3], keep_waiting)
