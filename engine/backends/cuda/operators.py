"""Operators that carry a call of Kiln's through Inductor. A loaded graph does without them."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def _library() -> Any:
    """Its operators last as long as it does."""
    return torch.library.Library("kiln", "FRAGMENT")


def operator(schema: str, function: Callable[..., Any], result: Callable[..., Any] | None = None) -> Any:
    """`result` stands in for a function that does not take fakes."""
    if not hasattr(torch.ops.kiln, name := schema.partition("(")[0]):
        _library().define(schema, tags=torch.Tag.needs_fixed_stride_order)
        _library().impl(name, function, "CompositeExplicitAutograd")
        if result:
            _library().impl(name, result, "Meta")
    return getattr(torch.ops.kiln, name)
