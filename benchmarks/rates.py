"""A step's time on some cards, calculated from the mock card's counts and the makers' published peak rates."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    # It can be imported only on the card.
    from devkit.card.traffic import Product


class Card(NamedTuple):
    """Dense, with float32 sums, in 10¹² operations a second. Memory is in GB/s. From NVIDIA's architecture papers."""

    half: float
    fp8: float
    int8: float
    memory: float


CARDS = {
    # It has no fp8 arithmetic.
    "3090": Card(71, 71, 284, 936),
    "4090": Card(165.2, 330.3, 660.6, 1008),
    "5090": Card(209.5, 419, 838, 1792),
    "H100": Card(989, 1979, 1979, 3350),
}


def calculated_ms(products: Iterable["Product"], other_bytes: int) -> dict[str, float]:
    """Each product takes its arithmetic or its bytes, whichever is slower, and all else its bytes."""
    products = list(products)

    def seconds(card: Card) -> float:
        # Float32 is taken as TF32.
        rates = {"int8": card.int8, "fp8": card.fp8, "half": card.half, "float32": card.half / 2}
        heavy = (max(each.operations / rates[each.kind] / 1e12, each.bytes / card.memory / 1e9) for each in products)
        return sum(heavy) + other_bytes / card.memory / 1e9

    return {f"{name} ms (calculated)": round(seconds(card) * 1e3, 1) for name, card in CARDS.items()}


def int8_share(products: Iterable["Product"]) -> float:
    """Of the linear layers' arithmetic."""
    linear = [each for each in products if each.is_linear]
    return sum(each.operations for each in linear if each.kind == "int8") / max(
        sum(each.operations for each in linear), 1
    )
