"""Blocks that are written as text, each in a module of its own, so that a test can change any state that they read."""

import itertools
import sys
import textwrap
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from .toys import Stack, seeded

_HEAD = """
import collections, contextlib, dataclasses, enum, functools, math, operator, os, sys, threading, types, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

class Thing:
    def __init__(self, **fields): vars(self).update(fields)
"""
_numbers = itertools.count()


class Script:
    """`source` defines `Block`. Statements can use `blocks`, `each(name, value)`, `patch(holder, name, value)`
    and `enter(context)`; the last two are undone at the end.
    """

    def __init__(self, source: str, undo: ExitStack) -> None:
        self.module = types.ModuleType(f"scripted_{next(_numbers)}")
        sys.modules[self.module.__name__] = self.module
        undo.callback(sys.modules.pop, self.module.__name__)

        def patch(holder: Any, name: str, value: Any) -> None:
            undo.enter_context(mock.patch.object(holder, name, value, create=True))

        def each(name: str, value: Any) -> None:
            for block in self.model.blocks:
                setattr(block, name, value)

        vars(self.module).update(patch=patch, each=each, enter=undo.enter_context)
        self.run(_HEAD + textwrap.dedent(source))
        # Traces are kept by the model's name.
        self.model = seeded(type(self.module.__name__, (Stack,), {})(self.module.Block(), self.module.Block()))
        vars(self.module)["blocks"] = self.model.blocks

    def run(self, statements: str) -> None:
        exec(compile(statements, self.module.__name__, "exec"), vars(self.module))

    def value(self, expression: str) -> Any:
        return eval(expression, vars(self.module))

    def eager(self, *args: Any) -> Any:
        """Passes Kiln by."""
        return Stack.forward(self.model, *args)


@contextmanager
def scripted(source: str) -> Iterator[Script]:
    with ExitStack() as undo:
        yield Script(source, undo)
