"""Hashes of the code that shapes a graph, for the automatic cache's key. Comments and docstrings do not count."""

import ast
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

_ENGINE = Path(__file__).parents[1]
# Tracing has its effect through the program, which is in a graph's name.
_SHAPING = tuple(_ENGINE / folder for folder in ("ir", "passes", "backends"))
_NATIVE = (".cpp", ".h")


def source_hash(followed: Iterable[Path], alone: Iterable[Path] = ()) -> str:
    """Of these files, of what the first import from the folders that shape code, and of the C++ beside those."""
    files, pending = set(), list(followed)
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending += _read(file)[1]
    native = (each for folder in {file.parent for file in files} for each in folder.iterdir() if each.suffix in _NATIVE)
    contents = [file.read_bytes().replace(b"\r\n", b"\n") for file in native]
    contents += [_read(file)[0] for file in {*files, *alone}]
    return hashlib.sha256(b"".join(sorted(contents))).hexdigest()


@functools.cache
def _read(file: Path) -> tuple[bytes, tuple[Path, ...]]:
    """Its code, and the files that it imports, inside functions too. The engine's imports are all relative."""
    tree, found = ast.parse(file.read_bytes()), []
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Constant(str()) as docstring):
                docstring.value = ""
            case ast.ImportFrom(module, names, level) if level:
                path = file.parents[level - 1].joinpath(*(module or "").split("."))
                found += [path.with_suffix(".py"), *(path / f"{each.name}.py" for each in names)]
    shaping = (each for each in found if each.is_file() and _shapes_code(each))
    return hashlib.sha256(ast.dump(tree).encode()).digest(), tuple(shaping)


def _shapes_code(file: Path) -> bool:
    return any(map(file.is_relative_to, _SHAPING)) or not file.is_relative_to(_ENGINE)
