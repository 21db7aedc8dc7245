"""Hashes of the code that shapes a graph, for the automatic cache's key."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_NATIVE = (".cpp", ".h")


def source_hash(code: Any) -> str:
    """Of a class's or a function's file, of all the engine's files that it imports, and of the C++ beside those."""
    return _hash(Path(inspect.getfile(code)))


@functools.cache
def engine_hash() -> str:
    """Changes with any update of Kiln's engine."""
    return _hash_of(file for file in Path(__file__).parents[1].rglob("*") if file.suffix in (".py", *_NATIVE))


@functools.cache
def _hash(start: Path) -> str:
    files, pending = set(), [start]
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending += _imported(file)
    files |= {each for folder in {file.parent for file in files} for each in folder.iterdir() if each.suffix in _NATIVE}
    return _hash_of(files)


def _hash_of(files: Iterable[Path]) -> str:
    contents = sorted(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return hashlib.sha256(b"".join(contents)).hexdigest()


@functools.cache
def _imported(file: Path) -> tuple[Path, ...]:
    """Inside functions too. The engine imports its own files by relative name only."""
    found = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            found += [module.with_suffix(".py"), module / "__init__.py", *(module / f"{n.name}.py" for n in node.names)]
    return tuple(filter(Path.is_file, found))
