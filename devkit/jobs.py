"""The jobs that follow a user's first image, as arguments of `Case.sample`."""

import random
import time
from collections.abc import Iterator
from typing import Any

from .compiler import hurry
from .paths import import_kiln

FIRST: dict[str, Any] = {"size": 64, "cfg": 1.0}
# A new size, a longer prompt, a batch, CFG, and two more sizes.
NEXT: list[dict[str, Any]] = [
    FIRST | change
    for change in ({"size": (96, 64)}, {"tokens": 154}, {"batch": 4}, {"cfg": 3.0}, {"size": (72, 88)}, {"size": 40})
]


def sweep(count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Sides are multiples of 8 pixels."""
    rng = random.Random(seed)
    for _ in range(count):
        size = 8 * rng.randint(2, 13), 8 * rng.randint(2, 13)
        batch, tokens = rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 5, 16, 77, 154])
        yield {"size": size, "batch": batch, "tokens": tokens, "cfg": rng.choice([1.0, 3.0])}


def pause() -> None:
    """Until nothing is being built any more."""
    while import_kiln().status()["compiling"]:
        hurry()
        time.sleep(0.3)
