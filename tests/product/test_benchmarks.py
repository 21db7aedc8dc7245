"""Each kind of benchmark suite runs to its table, on small models. No figure from here means anything."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import rates, run
from devkit.matrix import only, wide
from devkit.paths import ROOT

pytestmark = pytest.mark.slow

# With a column that each has to give. The others differ from one of these in their model alone.
SMOKED = {
    "flux": "compiles after restart",
    "vae": "speed-up",
    "step-wan-int8": "speed-up",
    "step-flux": "of the limit",
    "step-vae": "speed-up",
    "narrow": "Kiln ms",
    "audit": "median %",
    "own-python": "ms, graphs running",
    "tokens": "growth MiB",
    "sdxl-controlnet": "peak MiB",
    "lora": "new compiles",
    "checkpoint": "new compiles",
    "soak": "handles drift",
    "diffusers": "warm start s",
    "diffusers-memory": "peak MiB",
    "ranks": "speed-up",
    "first-image": "speed-up",
}
COMPILED = {"waiting": "restart adds s", "card-flux-fp8": "launches"}


def kind(suite):
    function = getattr(suite, "func", suite)
    return function, *(each for each in getattr(suite, "args", ()) if callable(each))


def smoke(name, folder, **variables):
    command = [sys.executable, "-m", "benchmarks.run", name, "--small", "--rounds=1", "--json", folder / "bench.json"]
    only = ["--only", "eager", "Kiln"] * name.startswith("card")
    env = os.environ | {"TORCHDYNAMO_DISABLE": "1", **variables}
    done = subprocess.run([*command, *only], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "bench.json").read_text(encoding="utf-8"))[name].values()


def test_no_kind_of_suite_is_left_out():
    suites = run.suites(peers=False)
    assert {kind(suite) for suite in suites.values()} == {kind(suites[name]) for name in SMOKED | COMPILED}


@pytest.mark.interpreted
@pytest.mark.parametrize("name", only(["step-flux"], SMOKED))
def test_a_suite_runs(name, tmp_path):
    assert any(SMOKED[name] in row for row in smoke(name, tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="needs the mock card")
@pytest.mark.parametrize("name", wide(*COMPILED))
def test_a_suite_that_needs_the_compiler_runs(name, tmp_path):
    assert any(COMPILED[name] in row for row in smoke(name, tmp_path))


def test_a_calculated_step_takes_each_product_at_the_slower_of_its_two_rates():
    # On a 4090: a second of arithmetic in half precision, one in int8, and one of memory.
    products = [
        SimpleNamespace(kind="half", operations=165.2e12, bytes=1, is_linear=True),
        SimpleNamespace(kind="int8", operations=660.6e12, bytes=1, is_linear=True),
        SimpleNamespace(kind="half", operations=1, bytes=1008e9, is_linear=False),
    ]
    assert rates.calculated_ms(products, 504e9)["4090 ms (calculated)"] == 3500
    assert rates.int8_share(products) == pytest.approx(0.8, abs=1e-3)
