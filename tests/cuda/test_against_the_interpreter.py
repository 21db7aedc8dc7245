"""The engine's test of a back end against the interpreter, on the card."""

import runpy

import pytest

from devkit.paths import ROOT


@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_triton_kernels_give_what_the_interpreter_gives(sizes, monkeypatch):
    tests = runpy.run_path(str(ROOT / "tests" / "engine" / "test_backends.py"))
    assert tests["DEVICE"].type == "cuda"
    tests["test_compiled_code_gives_what_the_interpreter_gives"](sizes, monkeypatch)
