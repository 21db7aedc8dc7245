"""Saves a pipeline's graphs to a folder, one graph file for each part, and loads them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import ranks
from ...errors import GraphFileError
from ...report.stats import log
from ...runtime.engine import DEFAULT
from .. import attach, saving
from . import arguments, parts
from .pipeline import PipeT, compile_pipe, setup_of

# Not plain `.safetensors`: the folder may hold weights too, under the names of the parts.
_SUFFIX = ".kiln.safetensors"


def save_pipe(
    pipe: Any, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Iterable[str] = (), overwrite: bool = True
) -> None:
    """Writes the graphs that have served the pipeline so far, and waits for those that serve other sizes.

    Without `overwrite`, a part that has a file keeps it.
    """
    parts.check_pipeline(pipe)
    ignored, folder = parts.read_ignores(pipe, ignores), arguments.folder(dir)
    overwrite, written = arguments.switch("overwrite", overwrite), 0
    wanted = {name: module for name, module in parts.find(pipe).items() if not parts.is_ignored(name, ignored)}
    due = {
        name: module for name, module in wanted.items() if overwrite or not os.path.exists(folder / (name + _SUFFIX))
    }
    saving.wait_until_built(DEFAULT, list(map(DEFAULT.state_of, due.values())))
    for name, module in due.items():
        path = folder / (name + _SUFFIX)
        written += (
            saving.add_to(DEFAULT, path, name, module)
            if ranks.has_others()
            else saving.save(DEFAULT, path, {name: module})
        )
    if not written and len(due) == len(wanted):
        log.warning(
            "Kiln has nothing to save yet: graphs are built when a compiled pipeline first runs. "
            "Call compile_pipe, run the pipeline once, then call save_pipe."
        )


def load_pipe(pipe: PipeT, dir: str | os.PathLike[str] = "cached_pipe", *, ignores: Iterable[str] = ()) -> PipeT:
    """Gives the pipeline the folder's graphs, and compiles it if it was not. Returns the same pipeline.

    What cannot be loaded is logged and later compiled as usual. With `on_failure: stop` it raises.
    """
    parts.check_pipeline(pipe)
    ignored, folder = parts.read_ignores(pipe, ignores), arguments.folder(dir)
    setup = setup_of(pipe) or setup_of(compile_pipe(pipe, ignores=ignored))
    assert setup is not None
    wanted = {name: module for name, module in setup.follow().items() if not parts.is_ignored(name, ignored)}
    paths = {name: path for name in wanted if os.path.exists(path := folder / (name + _SUFFIX))}
    problems = [] if paths or not wanted else [_why_nothing(folder, wanted)]
    for name, path in paths.items():
        try:
            # No device is named, because the pipeline may be moved or offloaded after this.
            setup.saved[name] = setup.saved.get(name, {}) | saving.load(DEFAULT, path, wanted[name], None)
        except GraphFileError as error:
            problems.append(f"Kiln cannot use {path}: {error}")
        if attachment := attach.attachment_of(wanted[name]):
            # They remember which graphs were missing.
            attachment.end_runs()
    DEFAULT.stats.load_failures.extend(problems)
    if problems and setup.options and setup.options.on_failure == "stop":
        raise GraphFileError(" ".join(problems))
    if problems:
        never = setup.options and setup.options.when == "never"
        what_then = "runs without Kiln" if never else "is compiled on first use, and save_pipe then writes it"
        log.warning("%s What is missing %s.", " ".join(problems), what_then)
    return pipe


def _why_nothing(folder: Path, names: Iterable[str]) -> str:
    if not folder.exists():
        return f"Kiln loaded no graphs, because the folder {folder} does not exist."
    if not folder.is_dir():
        return f"Kiln loaded no graphs, because {folder} is a file. Name the folder that save_pipe wrote."
    # OneDiff names each file after its part, with no ending.
    if any(os.path.isfile(folder / name) for name in (*names, *parts.USUAL)):
        return f"Kiln loaded no graphs, because {folder} was written by OneDiff, whose graphs only OneDiff can run."
    return f"Kiln loaded no graphs, because {folder} holds none for this pipeline's parts."
