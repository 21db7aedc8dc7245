"""What a script's user sees: a progress bar while graphs compile, and each piece of news once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

from .. import forks
from ..report.stats import log
from ..report.summary import Summary, plural

_MAX_REMEMBERED = 4096

# A child that is forked while another thread draws a bar would wait for this forever.
forks.adopt(TqdmDefaultWriteLock.th_lock, delays_fork=True)


class Console:
    def __init__(self, quiet: Callable[[], bool] = lambda: False) -> None:
        self._quiet = quiet
        self._said: set[Any] = set()
        self._local = threading.local()

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        """A bar appears only if `progress` is called inside."""
        outer = dict(vars(self._local))
        self._local.name, self._local.bar = name, None
        try:
            yield
            if (bar := self._local.bar) is not None:
                bar.update(bar.total - bar.n)
        finally:
            if self._local.bar is not None:
                self._local.bar.close()
            self._local.bar = None
            vars(self._local).update(outer)

    def progress(self, number: int, total: int) -> None:
        if self._quiet():
            return
        if self._local.bar is None:
            self._local.bar = tqdm(desc=f"Kiln: compiling {self._local.name}", total=total, unit="graph")
        bar = self._local.bar
        bar.total = total
        bar.update(number - 1 - bar.n)
        bar.refresh()

    def say(self, text: str) -> None:
        if self._is_news(text):
            log.warning("%s", text)

    def tell(self, name: str, summary: Summary) -> None:
        for note in summary.remarks():
            self.say(f"Kiln: {note}")
        if reasons := [reason for reason in list(summary.fallbacks) if self._is_news((name, reason))]:
            others = len(set().union(*(summary.fallbacks[reason] for reason in reasons))) - 1
            log.warning(
                "Kiln runs part of %s eagerly (%s%s): %s. kiln.report() has the details.",
                name,
                min(summary.fallbacks[reasons[0]]),
                f" and {plural(others, 'other block')}" if others else "",
                reasons[0].text.rstrip("."),
            )

    def _is_news(self, item: Any) -> bool:
        if item in self._said or len(self._said) >= _MAX_REMEMBERED:
            return False
        self._said.add(item)
        return True
