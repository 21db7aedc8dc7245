"""`compile_module`: failures, messages and lifetimes."""

import gc
import weakref

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import TOLERANCE, counting, relative_error, warnings_in
from kiln.engine.runtime.engine import DEFAULT

INPUT = torch.linspace(-1, 1, 21).view(3, 7)


def build(**options):
    return kiln.compile_module(nn.Sequential(nn.Linear(7, 5), nn.Tanh()), options=options)


def check(module):
    with torch.no_grad(), counting() as rose:
        assert relative_error(module(INPUT), module.forward(INPUT)) < TOLERANCE
    return rose


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    kiln.free_cache()
    yield
    kiln.free_cache()


def test_stop_raises_on_every_call(cold, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    module = build(on_failure="stop")
    for _ in range(3):
        with pytest.raises(kiln.KilnError, match="C\\+\\+ compiler"):
            check(module)


def test_a_failure_is_logged_once_and_forgotten_with_the_cache(cold, monkeypatch, caplog, capsys):
    module = build()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert [check(module)["eager_calls"] for _ in range(3)] == [1, 1, 1]
    (line,) = warnings_in(caplog)
    assert "C++ compiler" in line
    assert "Kiln: compiling" not in capsys.readouterr().err
    kiln.free_cache()
    rose = check(module)
    assert rose["graph_calls"] == rose["compiles"] == 1
    assert "Kiln: compiling Sequential: 100%" in capsys.readouterr().err
    check(module)
    assert not capsys.readouterr().err


def test_nothing_is_kept_alive():
    module = build()
    assert check(module)["graph_calls"] == 1
    kiln.free_cache()
    assert DEFAULT.graphs.count() == 0
    assert check(module)["graph_calls"] == 1
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_hooks_on_the_module_still_run():
    module = build()
    module.register_forward_hook(lambda _, inputs, output: output * 2)
    with torch.no_grad(), counting() as rose:
        assert relative_error(module(INPUT), module.forward(INPUT) * 2) < TOLERANCE
    assert rose["graph_calls"] == 1


def test_torch_compile_afterwards_takes_over():
    module = build()
    with torch.no_grad(), counting() as rose:
        assert torch.equal(torch.compile(module, backend="eager")(INPUT), module.forward(INPUT))
    assert rose["traces"] == rose["graph_calls"] == 0
