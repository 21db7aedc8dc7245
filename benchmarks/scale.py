"""`--small`: every suite on the tests' small models, to show that it runs. Processes that it starts see it too."""

import os
from typing import TypeVar

VARIABLE = "KILN_BENCH_SMALL"
ValueT = TypeVar("ValueT")


def choose(full: ValueT, small: ValueT) -> ValueT:
    return small if os.environ.get(VARIABLE) else full


def family(name: str) -> str:
    return choose(name, name.removesuffix("_full"))


def side(pixels: int) -> int:
    return choose(pixels, pixels // 8)
