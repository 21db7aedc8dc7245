"""The setting of the switch that compiles every diffusion model. It is one for the whole server."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ... import settings
from ...errors import KilnError
from ...options import CHOICES, Options
from ...report.stats import log

EXAMPLE = f'Send an object such as {{"on": true}}, with any of: on, {", ".join(CHOICES)}, skip.'


def _plain(name: str) -> str:
    """A workflow from Windows names a subfolder with a backslash, and Explorer copies a path in quotes."""
    return re.split(r"[/\\]", name.strip().strip("\"'"))[-1].casefold()


@dataclass(frozen=True)
class Choice:
    on: bool = False
    options: Options = Options(when="background")
    # The models to leave alone, as typed.
    skip: str = ""

    def fields(self) -> dict[str, Any]:
        return {"on": self.on, **asdict(self.options), "skip": self.skip}

    def changed(self, fields: Any) -> "Choice":
        if not isinstance(fields, dict):
            raise KilnError(f"Kiln's switch cannot be set to {reprlib.repr(fields)}. {EXAMPLE}")
        if unknown := fields.keys() - self.fields():
            raise KilnError(f"Kiln's switch has no {reprlib.repr(min(unknown))}. It has: {', '.join(self.fields())}.")
        on, skip = fields.get("on", self.on), fields.get("skip", self.skip)
        if not isinstance(on, bool):
            raise KilnError(f"`on` is {reprlib.repr(on)}. Give true or false.")
        if not isinstance(skip, str):
            raise KilnError(f"`skip` is {reprlib.repr(skip)}. Give names of model files in one text, with commas.")
        return Choice(on, replace(self.options, **{name: fields[name] for name in fields.keys() & CHOICES}), skip)

    def skipped(self, names: Iterable[str]) -> str | None:
        """The first of these that the user has listed, with or without a file's folder and ending."""
        listed = set(map(_plain, re.split(r"[,;\n]", self.skip))) - {""}
        return next((name for name in names if listed & {_plain(name), _plain(name).rpartition(".")[0]}), None)


class Switch:
    def __init__(self) -> None:
        self.choice = Choice()
        self.is_suspended = False
        # Whether the host's cache may hold a result that it has had a part in.
        self.has_served = False
        self._file: Path | None = None

    def load(self) -> None:
        """With KILN_AUTO set, the variables decide at each start, and nothing is read or kept."""
        try:
            variables = settings.auto()
            self._file = settings.home / "auto.json" if settings.home and "on" not in variables else None
            kept = json.loads(self._file.read_bytes()) if self._file and self._file.exists() else {}
            self.choice = Choice().changed(kept).changed(variables)
        except (KilnError, OSError, ValueError) as error:
            log.warning("Kiln's switch is off, because %s is wrong: %s", self._file or "KILN_AUTO", error)

    def change(self, fields: Any) -> Choice:
        self.choice = self.choice.changed(fields)
        try:
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(json.dumps(self.choice.fields()), encoding="utf-8")
        except OSError as error:
            log.warning("Kiln's switch keeps this setting only until a restart: %s", error)
        return self.choice

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For sampling that has to be the host's own."""
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False
