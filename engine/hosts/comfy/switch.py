"""The setting of the switch that compiles every diffusion model. It is one for the whole server."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ... import settings
from ...errors import KilnError
from ...files import write_atomically
from ...options import CHOICES, Options
from ...report.stats import log

EXAMPLE = f'Send an object such as {{"on": true}}, with any of: on, {", ".join(CHOICES)}, skip.'
# Explorer copies each path in quotes.
_BETWEEN_NAMES = re.compile(r'[,;、\n\t"“”]|(?<=\.safetensors) |(?<=\.gguf) ')


def _plain(text: str) -> str:
    """The names in it, without their folders, each between commas. One name may hold a comma too."""
    parts = _BETWEEN_NAMES.split(unicodedata.normalize("NFKC", text).casefold())
    names = (re.split(r"[/\\]", part)[-1].strip().strip("'[]") for part in parts)
    return f",{','.join(filter(None, names))},"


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
        if "*" in skip:
            raise KilnError(f"Kiln takes no * for models to exempt, as in {reprlib.repr(skip)}. Give whole names.")
        return Choice(on, replace(self.options, **{name: fields[name] for name in fields.keys() & CHOICES}), skip)

    def skipped(self, names: Iterable[str]) -> str | None:
        """The first of these that the user has listed, with or without a file's folder and ending."""
        listed = _plain(self.skip)
        forms = ((name, _plain(form)) for name in names for form in (name, name.rpartition(".")[0]))
        return next((name for name, form in forms if form.strip(",") and form in listed), None)


class Switch:
    def __init__(self) -> None:
        self.choice = Choice()
        self.is_suspended = False
        # Whether the host's cache may hold a result that it has had a part in.
        self.has_served = False
        # Why it did not start as it was set.
        self.problem: str | None = None
        self._file: Path | None = None

    def load(self) -> None:
        """With KILN_AUTO set, the variables decide at each start, and nothing is read or kept."""
        source = "KILN_AUTO"
        try:
            variables = settings.auto()
            self._file = settings.home / "auto.json" if settings.home and "on" not in variables else None
            source = str(self._file)
            kept = Choice().changed(json.loads(self._file.read_bytes()) if self._file and self._file.exists() else {})
            source = "KILN_AUTO_SKIP"
            self.choice = kept.changed(variables)
        except (KilnError, OSError, ValueError) as error:
            self.problem = f"Kiln's switch is off, because {source} is wrong: {error}"
            log.warning("%s", self.problem)

    def change(self, fields: Any) -> Choice:
        self.choice, self.problem = self.choice.changed(fields), None
        try:
            if self._file:
                write_atomically(self._file, json.dumps(self.choice.fields()).encode())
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
