"""Chooses which cases of a test are in every run. The others are marked `wide`, and `dev.py test --all` runs them."""

import itertools
from collections.abc import Iterable
from typing import Any

import pytest


def wide(*values: Any) -> list[Any]:
    return [pytest.param(*(value if type(value) is tuple else [value]), marks=pytest.mark.wide) for value in values]


def by_pairs(*axes: Iterable[Any]) -> list[Any]:
    """All combinations. Those that are not wide hold each value of each axis beside each of every other."""

    def pairs(case: tuple[Any, ...]) -> set[Any]:
        return set(itertools.combinations(enumerate(case), 2))

    cases, chosen = list(itertools.product(*axes)), []
    missing = set().union(*map(pairs, cases))
    while missing:
        chosen.append(max(cases, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(chosen[-1])
    return [case if case in chosen else wide(case)[0] for case in cases]
