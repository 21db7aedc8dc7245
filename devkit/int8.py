"""For tests and counts of `precision: int8` on a device that would not choose it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from .paths import import_kiln

_WINNERS = {"int8 products": "int8", "variant": "variant"}


@contextmanager
def winning() -> Iterator[None]:
    """As if integer products, and each graph that has them, had won their timings."""
    import_kiln()
    from kiln.engine.backends.tuner import Tuner

    def recall(tuner: Any, key: Any, own: Any = Tuner.recall) -> Any:
        return _WINNERS.get(key[0]) or own(tuner, key)

    with mock.patch.object(Tuner, "recall", recall):
        yield


def plain_linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """The quantised arithmetic, from its definition. Gives it in float64, and how far one step could move it."""
    import torch

    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < 16:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64))

    def quantised(rows: Any) -> tuple[Any, Any]:
        rotated = (matrix / 4 @ rows.cpu().double().unflatten(-1, (16, -1))).flatten(-2)
        steps = rotated.abs().amax(-1, keepdim=True) / 127
        return (rotated / steps.clamp(min=1e-300)).round(), steps

    (left, left_steps), (right, right_steps) = quantised(x), quantised(weight)
    scale = left_steps * right_steps.t()
    return left @ right.t() * scale + (0 if bias is None else bias.cpu().double()), 127 * scale
