"""The device's compiling back end against the interpreter, and what the automatic cache's key covers."""

import importlib
import random
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit.meter import TOLERANCE, relative_error
from devkit.paths import ROOT
from devkit.toys import DEVICE, Residual, counted, noise, seeded
from kiln.engine import settings
from kiln.engine.backends.interpreter import Interpreter
from kiln.engine.ir import execute
from kiln.engine.runtime.engine import Engine, Setup
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host


class Mixture(nn.Module):
    """Has something for each pass, a write into an argument, and a result that is a view."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.layer = nn.Conv2d(16, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.Linear(64, 192)

    def forward(self, x, total):
        tokens = F.silu(self.norm(self.wide(x))).flatten(2).transpose(1, 2)
        query, key, value = self.layer(tokens).unflatten(2, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        merged = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        total += merged.mean(1)
        return merged[:, 1:], F.gelu(merged) + tokens


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_compiled_code_gives_what_the_interpreter_gives(sizes, monkeypatch):
    rng, module = random.Random(0), kiln.compile_module(seeded(Mixture()), options={"sizes": sizes})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for seed in range(1 if sizes == "per-resolution" else 4):
        x, results = noise(2, 16, rng.randint(5, 12), rng.randint(13, 20), seed=seed), []
        for backend in ("interpreter", "inductor"):
            monkeypatch.setenv("KILN_BACKEND", backend)
            kiln.free_cache()
            total = noise(2, 64)
            with counted() as rose:
                results.append([*module(x, total), total])
            assert (rose["graph_calls"], rose["eager_calls"]) == (1, 0)
        for interpreted, compiled in zip(*results, strict=True):
            assert relative_error(compiled, interpreted) < TOLERANCE and compiled.stride() == interpreted.stride()


class UnpackingInHalf(Residual):
    def forward(self, x):
        return x @ (self.layer.weight.half() * self.norm.weight.half()).float()


def test_a_float32_result_keeps_the_roundings_of_weights_that_are_unpacked_in_half():
    module, x = seeded(UnpackingInHalf()), noise(7, 64)
    with counted() as rose:
        expected = module(x)
        assert relative_error(kiln.compile_module(module)(x), expected) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"]) == (1, 0)


@pytest.mark.interpreted
def test_the_interpreter_gives_eagers_bits_and_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "Popen", None)
    module, x = seeded(Residual()), noise(7, 64)
    with counted() as rose:
        expected = module(x)
        assert torch.equal(kiln.compile_module(module)(x), expected)
    assert (rose["graph_calls"], rose["compiles"]) == (1, 1)


def test_an_unknown_back_end_is_named(monkeypatch):
    monkeypatch.setenv("KILN_BACKEND", "nexfort")
    with pytest.raises(kiln.KilnError, match=r"KILN_BACKEND is 'nexfort'.*inductor or interpreter"):
        kiln.compile_module(Residual())


PASS = """
from kiln.engine.passes.base import Pass

class Nothing(Pass):
    def __call__(self, program):
        from .helper import apply
        return apply(program)
"""


@pytest.mark.interpreted
def test_a_change_to_a_pass_or_to_what_it_imports_builds_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    module, x = seeded(Residual()), noise(7, 64)

    def compiles(package, main=PASS, helper="apply = lambda program: program"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "main.py").write_text(main)
        (tmp_path / package / "helper.py").write_text(helper)
        importlib.invalidate_caches()
        monkeypatch.setattr(Interpreter, "passes", lambda *_: [importlib.import_module(f"{package}.main").Nothing()])
        engine = Engine()
        with torch.no_grad(), Runner(Host(), module, Setup(engine=engine)).step("7", x.device):
            module(x)
        assert engine.stats.counters()["graph_calls"] == 1
        return engine.stats.counters()["compiles"]

    assert [compiles("first_release"), compiles("same_release")] == [1, 0]
    assert compiles("other_pass", main=PASS.replace("apply(program)", "apply(apply(program))")) == 1
    assert compiles("other_helper", helper="apply = lambda program: program._replace()") == 1


def fingerprint_after(change, package, tmp_path, text="\nCHANGED = 1\n"):
    shutil.copytree(ROOT / "engine", tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (tmp_path / package).glob(change):
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(f"{package}.backends.choose").create("inductor", DEVICE).fingerprint
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


@pytest.mark.slow
def test_the_key_covers_the_back_ends_own_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    own = ["cpu/rules.py", "cpu/matmul.cpp", "cpu/int8.py"] if DEVICE.type == "cpu" else ["cuda/build.py"]
    shaping = ["passes/heads.py", "ir/execute.py", "backends/inductor.py", *(f"backends/{name}" for name in own)]
    changes = ["nothing", "[gtrsh]*/**/*.py", "backends/cuda/replay.py", "compile/*.py", *shaping]
    found = [fingerprint_after(each, f"copy_{n}", tmp_path) for n, each in enumerate(changes)]
    commented = fingerprint_after("**/*.py", "commented", tmp_path, "\n\n# A comment.\n")
    assert set(found[:4]) == {commented} and commented not in found[4:]


def test_features_are_switched_off_by_name(monkeypatch):
    monkeypatch.setenv("KILN_DISABLE", " Tuning, never_slower;quantized ")
    assert settings.disabled() == {"tuning", "never-slower", "quantised"}
    monkeypatch.setenv("KILN_DISABLE", "tuning,cudagraphs")
    with pytest.raises(kiln.KilnError, match=r"KILN_DISABLE names 'cudagraphs'.*layers, runs"):
        kiln.compile_module(Residual())


def test_the_interpreter_lets_go_of_a_value_after_its_last_use():
    """It is the reference for a variant, and makes a call-out's first arguments, also at the size of a video."""
    x, made, alive = noise(4, 64), [], []
    with torch.no_grad():
        program = tracer.trace(Host(), torch.nn.Sequential(*[torch.nn.Tanh()] * 6), (x,), {}).program

    def apply(position, name, args, kwargs):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(result := execute.call(name, args, kwargs)))
        return result

    execute.walk(program, {}, [x], apply)
    assert alive == [0, 1, 1, 1, 1, 1]
