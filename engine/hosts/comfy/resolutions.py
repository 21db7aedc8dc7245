"""Reads a list of resolutions as people type it."""

import re
import unicodedata

from ...errors import KilnError

MAX_RESOLUTIONS = 32
MIN_SIDE, MAX_SIDE = 16, 8192
_MAX_CHARACTERS = 10_000
_EXAMPLE = "Write width x height in pixels, such as 1024x1024, 832x1216."

_TIMES = "x*×✕✖╳хХ"  # noqa: RUF001 - the last two are Cyrillic
_SIZE = rf"(\d{{1,9}})\s*(?:px\s*)?[{_TIMES}]\s*(\d{{1,9}})(?:\s*px)?"
_ENTRY = re.compile(rf"{_SIZE}(?:\s+{_SIZE})*", re.IGNORECASE)


def _plain(character: str) -> str:
    kind = unicodedata.category(character)
    if kind == "Cf" or character == "\ufe0f":
        return ""
    # A raised or circled number is not one more digit.
    return character if kind == "No" else unicodedata.normalize("NFKC", character)


def parse(text: str) -> list[tuple[int, int]]:
    """Widths and heights, in order and without repeats."""
    if len(text) > _MAX_CHARACTERS:
        raise KilnError(f"The list that starts {text[:40]!r} is too long. Give at most {MAX_RESOLUTIONS} resolutions.")
    # Full-width forms become ASCII, and the invisible marks that come with pasted text go.
    plain = "".join(_plain(character) for character in text)
    found: dict[tuple[int, int], None] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,;、\r\n\u2028]", plain))):
        if not _ENTRY.fullmatch(entry):
            raise KilnError(f"{entry[:60]!r} is not a resolution. {_EXAMPLE}")
        for match in re.finditer(_SIZE, entry, re.IGNORECASE):
            width, height = map(int, match.groups())
            if not (MIN_SIDE <= width <= MAX_SIDE and MIN_SIDE <= height <= MAX_SIDE):
                raise KilnError(f"{match[0]!r} is out of range: each side must be {MIN_SIDE} to {MAX_SIDE} pixels.")
            found[width, height] = None
            if len(found) > MAX_RESOLUTIONS:
                raise KilnError(
                    f"The list is too long from {match[0]!r} on. Give at most {MAX_RESOLUTIONS} resolutions; "
                    "sizes: auto serves all others without compiling."
                )
    if not found:
        raise KilnError(f"The list of resolutions is empty. {_EXAMPLE}")
    return list(found)
