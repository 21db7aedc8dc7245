"""Measures one subject."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ..meter import relative_error
from ..models.checks import compiled, counting
from ..models.flops import flops_outside_graphs
from ..paths import import_kiln
from .subject import Subject


@dataclass
class Result:
    share: float  # of the arithmetic, in graphs
    call_outs: int  # in one run
    error: float  # the largest of all runs
    compiles: tuple[int, ...]  # at each size
    # Why looking ahead stopped in the first run, if it did. None if it never began.
    stops: list[str] | None
    reasons: dict[str, str]  # by block


@contextmanager
def _nothing_cached() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, KILN_CACHE_DIR=folder):
        import_kiln().free_cache()
        try:
            yield
        finally:
            import_kiln().free_cache()


@contextmanager
def _looking_ahead() -> Iterator[list[str]]:
    """For each walk, why it stopped. That is empty if it got to the end."""
    from kiln.engine.compile import look_ahead
    from kiln.engine.report.stats import log

    walks: list[str] = []

    def dry_run(*args: Any, original: Any = look_ahead.dry_run) -> bool:
        with mock.patch.object(log, "debug") as debug:
            ended = original(*args)
        said = (logging.LogRecord("", 0, "", 0, call.args[0], call.args[1:], None) for call in debug.call_args_list)
        stops = (record.getMessage() for record in said if "look" in str(record.msg))
        walks.append("" if ended else next(stops, "it stopped"))
        return bool(ended)

    with mock.patch.object(look_ahead, "dry_run", dry_run):
        yield walks


@torch.inference_mode()
def measure(subject: Subject, sizes: int = 3) -> Result:
    """With the nodes' default options."""
    plain, run = subject
    expected = [run(plain, number) for number in range(sizes)]
    if not all(each.isfinite().all() and each.std() > 0 for each in expected):
        raise ValueError("the host's own result is constant or not finite")
    total = flops_outside_graphs(lambda: run(plain, 0))
    errors, counts = [], []
    with _nothing_cached():
        part = compiled(plain, sizes="auto", on_failure="fall back")

        def compare(number: int) -> None:
            with counting() as done:
                errors.append(relative_error(run(part, number), expected[number]))
            counts.append(done)

        with _looking_ahead() as walks:
            compare(0)
        # The first call of a graph is checked against the host, so it is the second that shows its result.
        compare(0)
        outside = flops_outside_graphs(lambda: run(part, 0))
        for number in range(1, sizes):
            compare(number)
    first, again, *later = counts
    return Result(
        share=1 - outside / total,
        call_outs=again.call_outs,
        error=float(torch.tensor(errors).max()),
        compiles=tuple(done.compiles for done in (first, *later)),
        stops=list(dict.fromkeys(filter(None, walks))) if walks else None,
        reasons={block: reason for done in counts for block, reason in done.reasons.items()},
    )
