"""Writes that leave either the old file or the new one, whenever they are cut short."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".part"
# Windows replaces no file that is open, as one is while another process or a virus scanner reads it.
_RETRIES_S = (0.02, 0.1, 0.3, 0.6) if os.name == "nt" else ()


@contextmanager
def staged(path: Path, data: bytes, mode: int = 0o666, durable: bool = True) -> Iterator[Path]:
    """A finished file beside `path`, for the caller to move into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".kiln-{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """Waiting for the disk can take seconds, so what is signed and can be made again need not be `durable`."""
    with staged(path, data, durable=durable) as partial:
        for pause in _RETRIES_S:
            with suppress(PermissionError):
                return os.replace(partial, path)
            time.sleep(pause)
        return os.replace(partial, path)
