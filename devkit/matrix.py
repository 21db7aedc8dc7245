"""Chooses which cases of a test are in every run. The others are marked `wide`, and `dev.py test --all` runs them."""

from collections.abc import Iterable, Sequence
from typing import Any

import pytest


def wide(*values: Any) -> list[Any]:
    return [pytest.param(*(value if type(value) is tuple else [value]), marks=pytest.mark.wide) for value in values]


def only(usual: Sequence[Any], every: Iterable[Any]) -> list[Any]:
    """Every case, of which all but the usual ones are wide."""
    return [*usual, *wide(*(case for case in every if case not in usual))]
