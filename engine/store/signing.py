"""Graphs are machine code, so Kiln runs only those that were signed with this install's key."""

import functools
import hashlib
import hmac
import os
import secrets
from pathlib import Path

from .. import settings
from ..errors import KilnError
from ..files import staged

_MIN_KEY_BYTES = 16
SIGNATURE_BYTES = 32


class SigningKeyError(KilnError):
    """The key cannot be read or made."""


def _create(path: Path) -> None:
    with staged(path, secrets.token_hex(32).encode() + b"\n", mode=0o600) as partial:
        try:
            # Unlike a rename, a link fails if another process got there first, and then its key stands.
            os.link(partial, path)
        except OSError:
            if not path.exists():
                os.replace(partial, path)


@functools.cache
def _read(path: Path) -> bytes:
    try:
        if not path.exists():
            _create(path)
        # Editors and secret stores add a byte order mark or a line end.
        key = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise SigningKeyError(
            f"Kiln's signing key {path} cannot be read or made ({error.strerror}). Set KILN_KEY_FILE to a usable file."
        ) from error
    if len(key) < _MIN_KEY_BYTES:
        raise SigningKeyError(
            f"Kiln's signing key {path} is shorter than {_MIN_KEY_BYTES} bytes. Restore it, or delete it for a new one."
        )
    return key


def sign(*parts: bytes) -> bytes:
    signer = hmac.new(_read(settings.key_file()), digestmod=hashlib.sha256)
    for part in parts:
        signer.update(len(part).to_bytes(8, "little"))
        signer.update(part)
    return signer.digest()


def is_signed(signature: bytes, *parts: bytes) -> bool:
    return hmac.compare_digest(signature, sign(*parts))


def key_id() -> str:
    """Tells keys apart without giving them away."""
    return sign(b"key id").hex()[:8]
