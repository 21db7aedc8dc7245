"""Single int8 layers. Given eager's own input they round as eager does, so the bound is the usual one."""

import json
import os

import pytest
import torch

import kiln
from devkit.models.checks import assert_matches
from devkit.models.weights import noise
from kiln.engine.backends.cpu import int8
from kiln.engine.runtime.engine import DEFAULT

INNER, OUTER = 256, 72
FORMS = {
    "one scale": {},
    "a scale for each row, no bias": {"scales": (OUTER, 1), "bias": False},
    "rotated": {"scales": (OUTER, 1), "convrot": True, "convrot_groupsize": 256},
    "rotated in small groups": {"scales": (OUTER, 1), "convrot": True, "convrot_groupsize": 16},
}


@pytest.fixture(autouse=True)
def inference(host):
    with torch.inference_mode():
        yield


def int8_layer(dtype=torch.float32, scales=(), bias=True, **settings):
    import comfy.ops

    layer = comfy.ops.mixed_precision_ops({}, dtype).Linear(INNER, OUTER, bias=bias, device="cpu", dtype=dtype)
    stored = {
        "weight": (noise("weight", (OUTER, INNER), 0) * 30).round().clamp(-127, 127).to(torch.int8),
        "weight_scale": noise("scale", scales, 0).exp() / 500,
        "comfy_quant": torch.tensor(list(json.dumps({"format": "int8_tensorwise"} | settings).encode())).byte(),
    }
    layer.load_state_dict(stored | ({"bias": noise("bias", (OUTER,), 0)} if bias else {}), strict=False)
    return layer


def through_kiln(module, x, **options):
    from kiln.engine.hosts.comfy.host import HOST
    from kiln.engine.options import Options
    from kiln.engine.runtime.engine import Setup
    from kiln.engine.runtime.runner import Runner

    with Runner(HOST, module, Setup(Options(**options))).step(str(x.shape), x.device):
        return module(x)


def rows(count, width=INNER):
    """Of very different sizes, and one of zeros."""
    x = noise("input", (2, count, width), 0) * noise("sizes", (2, count, 1), 0).exp()
    x[0, 1] = 0
    return x


@pytest.mark.parametrize("form", FORMS)
def test_a_cpu_computes_the_layer_inside_the_graph(form, monkeypatch):
    # An audit runs the host's layer.
    monkeypatch.setenv("KILN_AUDIT", "off")
    layer, x = int8_layer(**FORMS[form]), rows(9)
    expected = layer(x)
    assert_matches(lambda: through_kiln(layer, x), expected)
    with torch.profiler.profile() as profile:
        assert_matches(lambda: through_kiln(layer, x), expected)
    called = {event.name for event in profile.events()}
    assert called and "comfy_kitchen::int8_linear" not in called


@pytest.mark.parametrize("choice", ["torch", "matmul"])
def test_either_product_gives_eagers_result(tmp_path, monkeypatch, choice):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    kiln.free_cache()
    DEFAULT.backend(torch.device("cpu")).kernel_tuner.remember("linear int8", choice)
    layer, x = int8_layer(**FORMS["a scale for each row, no bias"]), rows(9)
    assert_matches(lambda: through_kiln(layer, x), layer(x))
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("*.kiln"))
    assert (b"torch._int_mm(" in stored) == (choice == "torch")


@pytest.mark.parametrize(("dtype", "compiles"), [(torch.float32, 1), (torch.bfloat16, 0)])
def test_an_update_of_comfy_kitchen_renews_the_graphs_that_stand_in_for_it(tmp_path, monkeypatch, dtype, compiles):
    import comfy_kitchen

    x = rows(11).to(dtype)

    def compiles_after_a_restart():
        kiln.free_cache()
        int8._source_digest.cache_clear()
        layer = int8_layer(dtype)
        return assert_matches(lambda: through_kiln(layer, x), layer(x)).compiles

    compiles_after_a_restart()
    (tmp_path / "newer.py").write_text("ROUNDING = 'down'")
    os.utime(tmp_path / "newer.py", (0, 0))
    with monkeypatch.context() as updated:
        updated.setattr(comfy_kitchen, "__path__", [*comfy_kitchen.__path__, str(tmp_path)])
        assert compiles_after_a_restart() == compiles
    assert compiles_after_a_restart() == 0


def test_one_graph_serves_any_number_of_rows():
    layer = int8_layer(**FORMS["rotated"])
    done = [
        assert_matches(lambda: through_kiln(layer, x, sizes="any-size"), layer(x))  # noqa: B023
        for x in map(rows, (9, 14, 33))
    ]
    assert done[1].compiles == done[2].compiles == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_the_hosts_roundings(dtype):
    layer, x = int8_layer(dtype, **FORMS["rotated"]), rows(9).to(dtype)
    assert_matches(lambda: through_kiln(layer, x), layer(x))


class Gated(torch.nn.Module):
    """The host calls comfy_kitchen's Python here, and not its operator."""

    def __init__(self):
        super().__init__()
        self.layer = int8_layer(**FORMS["rotated"])

    def forward(self, x):
        import comfy.ops

        return comfy.ops.linear_input_act(self.layer, x, "swiglu")


def test_a_block_that_bypasses_the_operator_calls_out_and_leaves_no_fake_in_the_hosts_cache(monkeypatch):
    from comfy_kitchen.tensor import int8_utils

    block, x = Gated(), rows(9, 2 * INNER)
    expected = block(x)
    monkeypatch.setattr(int8_utils, "_HADAMARD_CACHE", {})
    assert assert_matches(lambda: through_kiln(block, x), expected).call_outs == 1
    assert {type(matrix) for matrix in int8_utils._HADAMARD_CACHE.values()} == {torch.Tensor}
