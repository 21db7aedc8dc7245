"""`precision: int8` on a card: its kernels, what the clock decides, and the host's weights."""

import copy
import importlib.machinery
import runpy
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit import int8
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.models import on_card, with_lora
from devkit.models.checks import assert_matches, compiled, counting
from devkit.models.stacks import packed_case
from devkit.paths import ROOT
from devkit.toys import Stack, counted, noise, seeded

INT8 = {"precision": "int8"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, *wide(torch.float32, torch.float16)], ids=str)
def test_triton_kernels_match_their_definition(dtype):
    tests = runpy.run_path(str(ROOT / "tests" / "engine" / "test_int8_products.py"))
    with int8.winning():
        tests["test_a_kernel_matches_its_definition_at_odd_shapes_and_strides"](dtype, "sliced", True)
    kiln.free_cache()


@pytest.mark.wide
def test_triton_kernels_keep_what_is_not_finite_in_its_rows():
    tests = runpy.run_path(str(ROOT / "tests" / "engine" / "test_int8_products.py"))
    with int8.winning():
        tests["test_zeros_infinities_and_nan_stay_in_their_rows"](is_first_call=False)
    kiln.free_cache()


class InFp8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", noise(136, 256, seed=1).to(torch.float8_e4m3fn))
        self.register_buffer("scales", torch.tensor([0.5, 0.3], device="cuda"))
        self.register_buffer("bias", noise(136).bfloat16())

    def forward(self, x):
        whole = F.ScalingType.TensorWise
        left, right = x.to(torch.float8_e4m3fn), self.weight.t()
        return F.scaled_mm(left, right, self.scales[0], whole, self.scales[1], whole, bias=self.bias)


@pytest.mark.interpreted
def test_a_product_in_fp8_becomes_one_in_integers():
    model, x = InFp8(), noise(160, 256).bfloat16()
    with int8.winning(), counted() as rose:
        result = kiln.compile_module(copy.deepcopy(model), options=INT8)(x)
    expected, _ = int8.plain_linear(x.to(torch.float8_e4m3fn).float() * 0.5, model.weight.float() * 0.3, model.bias)
    assert rose["graph_calls"] == kiln.status()["int8"][-1]["blocks"] == 1
    # It is that arithmetic up to bfloat16's rounding, and several times as far from the exact one.
    assert relative_error(result.cpu(), expected) < 2**-8 < relative_error(result, model(x)) / 2


def clock(**costs):
    """Gives the names of the launches."""
    from devkit.card import control

    def cost(launch):
        names.append("triton" if launch.programs else launch.name)
        return costs.get(names[-1], 0)

    names = []
    return control.clock(cost), names


def steady(fast, x, **costs):
    """The result, and the launches of a call after the first."""
    timing, names = clock(**costs)
    with counted() as rose, timing:
        fast(x)
        names.clear()
        result = fast(x)
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)
    return result, names


def why_exact():
    return " ".join(kiln.status()["int8"][-1]["exact"])


@pytest.mark.mock_card
@pytest.mark.usefixtures("nothing_cached")
@pytest.mark.parametrize("layers", [1, *wide(2)])
def test_the_clock_decides_and_the_choice_is_remembered(layers, tmp_path):
    def run(**costs):
        kiln.free_cache()
        result, names = steady(kiln.compile_module(copy.deepcopy(model), options=INT8), x, **costs)
        assert relative_error(result, model(x)) < 0.03
        return names

    def forget_choices():
        for file in tmp_path.glob("*.kiln"):
            if file.read_bytes()[32:] in (b"exact", b"int8", b"variant"):
                file.unlink()

    model = seeded(nn.Sequential(nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 128))[: layers + 1]).bfloat16()
    x, floats = noise(160, 128).bfloat16(), {"mm": 8, "addmm": 8}
    with counting() as done:
        assert "_int_mm" not in run(**floats, _int_mm=8) and "no fast integer products" in why_exact()
    assert done.compiles == 1
    # The products win by themselves, and lose with the weight's quantising.
    for triton, wins in ((9, False), (3.9, False), (1, True)):
        forget_choices()
        assert ("_int_mm" in (names := run(**floats, _int_mm=2, triton=triton))) == wins
        assert wins or "not clearly faster" in why_exact()
    # One kernel for each operand, of which one also scales and activates, and one for the last scaling.
    assert sorted(names) == ["_int_mm"] * layers + ["triton"] * (2 * layers + 1)
    assert run(_int_mm=50) == names


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, 32)).transpose(1, 2) for each in (self.norm(x), x.sin(), x.cos() * x))
        return F.scaled_dot_product_attention(q, k, v, scale=0.3).transpose(1, 2).flatten(2)


@pytest.fixture
def sage(monkeypatch):
    """A package of that name, whose kernel rounds its queries and keys to eight bits, and has the real one's faults."""
    from devkit.card import control

    def sageattn(q, k, v, tensor_layout, sm_scale):
        assert tensor_layout == "HND" and torch.cuda.current_stream() == torch.cuda.default_stream()
        control.tick(control.Launch("sage"))
        k -= k.mean(2, keepdim=True)
        q, k = ((each * 24).round().clamp(-127, 127) / 24 for each in (q, k))
        scores = q.float() @ k.float().mT * (sm_scale or q.size(-1) ** -0.5)
        return (scores.softmax(-1) @ v.half().float() * package.factor).to(v.dtype)

    package = types.ModuleType("sageattention")
    vars(package).update(sageattn=sageattn, factor=1, __spec__=importlib.machinery.ModuleSpec("sageattention", None))
    monkeypatch.setitem(sys.modules, "sageattention", package)
    return package


@pytest.mark.mock_card
@pytest.mark.usefixtures("nothing_cached")
@pytest.mark.parametrize(
    ("case", "is_used"),
    [
        pytest.param("faster", True),
        *(
            pytest.param(case, False, marks=pytest.mark.interpreted)
            for case in ("slower", "wrong", "exact", "chosen by the user")
        ),
    ],
)
def test_attention_in_eight_bits_is_a_candidate(case, is_used, sage):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    model, x, sage.factor = seeded(Attending()).half(), noise(1, 1024, 64).half(), 1.2 if case == "wrong" else 1
    fast = kiln.compile_module(copy.deepcopy(model), options={} if case == "exact" else INT8)
    others = dict.fromkeys(("flash_attention", "cudnn_attention", "efficient_attention"), 10)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]) if "user" in case else torch.no_grad():
        result, names = steady(fast, x, **others, sage=20 if case == "slower" else 3)
    assert ("sage" in names, "flash_attention" in names) == (is_used, not is_used)
    assert (2e-3 < relative_error(result, model(x)) < 0.05) == is_used


class SelfAttending(Attending):
    def forward(self, x, loudness):
        q = x.unflatten(-1, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q.cos() * loudness, scale=0.1).transpose(1, 2).flatten(2) / loudness


@pytest.mark.mock_card
@pytest.mark.interpreted
@pytest.mark.usefixtures("nothing_cached", "sage", "interpreter_replays")
def test_sage_attention_is_not_captured_changes_no_keys_and_takes_values_beyond_float16(caplog):
    from devkit.card import control

    model, x = Stack(SelfAttending(), SelfAttending()), (noise(1, 1024, 64) + 0.5).bfloat16()
    fast, original = kiln.compile_module(copy.deepcopy(model), options=INT8 | {"mode": "reduce-overhead"}), x.clone()
    timing, names = clock(flash_attention=900, cudnn_attention=900, efficient_attention=900)
    caplog.set_level("INFO", "kiln")
    captures = control.counters()["captures"]
    with timing, int8.winning(), counted() as rose:
        for loudness in (1, 1, 1, 1, 1, 1e6):
            names.clear()
            result = fast(x, factor := torch.full((1,), loudness, device=x.device, dtype=x.dtype))
    assert names.count("sage") == 2 and rose["graph_calls"] == 12 and control.counters()["captures"] == captures
    assert torch.equal(x, original) and relative_error(result, model(x, factor)) < 0.02
    assert "Stack without CUDA graph replay: SageAttention" in caplog.text
    with torch.cuda.stream(side := torch.cuda.Stream()), counted() as rose:
        side.wait_stream(torch.cuda.default_stream())
        assert relative_error(fast(x, factor), model(x, factor)) < 0.02
    assert rose["graph_calls"] == 2
    kiln.free_cache()


class Quantised(nn.Module):
    def __init__(self):
        import comfy_kitchen  # noqa: F401

        super().__init__()
        self.register_buffer("weight", (noise(64, 128) * 30).to(torch.int8))
        self.register_buffer("scale", torch.full((1,), 0.01))

    def forward(self, x):
        return torch.ops.comfy_kitchen.int8_linear(x.tanh(), self.weight, self.scale, None, 2).sin()


@pytest.mark.mock_card
@pytest.mark.usefixtures("nothing_cached")
def test_comfy_kitchens_own_int8_kernel_is_a_candidate(monkeypatch, tmp_path):
    from comfy_kitchen.registry import registry

    from devkit.card import control

    def get_implementation(name, *args, own=registry.get_implementation, **kwargs):
        def kernel(*args, **kwargs):
            control.tick(control.Launch("kitchen"))
            with pytest.MonkeyPatch.context() as one_launch:
                one_launch.setattr(control, "_cost", None)
                return function(*args, **kwargs)

        if name != "int8_linear":
            return own(name, *args, **kwargs)
        function = own(name, "eager")
        return kernel

    monkeypatch.setattr(registry, "get_implementation", get_implementation)
    model, x = Quantised().cuda(), noise(48, 128).bfloat16()
    for cost, wins, compiles in ((12, False, 1), (5, True, 1)):
        kiln.free_cache()
        for file in tmp_path.glob("*.kiln"):
            if file.read_bytes()[32:] == b"fused":
                file.unlink()
        with counting() as done:
            result, names = steady(kiln.compile_module(copy.deepcopy(model)), x, _int_mm=10, kitchen=cost)
        assert ("kitchen" in names, "_int_mm" in names, done.compiles) == (wins, not wins, compiles)
        assert relative_error(result, model(x)) < 0.02


def check_with_loras(case, **settings):
    """Each result is much nearer to its own eager one than to the others."""
    eager = [case.model, with_lora(case.model, 2.0), with_lora(case.model, 1.0)]
    expected, fast = [case.sample(each, **settings) for each in eager], compiled(case.model, **INT8)
    for number, model in enumerate((fast, with_lora(fast, 2.0), with_lora(fast, 1.0))):
        with int8.winning():
            done = assert_matches(lambda model=model: case.sample(model, **settings), expected[number], tolerance=0.02)
        assert kiln.status()["int8"][-1]["blocks"] == 4 and not (number == 2 and done.compiles)
        assert relative_error(expected[number - 1], expected[number]) > 0.06


@pytest.mark.wide
@pytest.mark.interpreted
@pytest.mark.parametrize(("family", "dynamic"), [("flux", True), ("flux_fp8", False)])
def test_offloaded_weights_and_loras_take_effect(family, dynamic):
    with on_card.loaded(family, None if "fp8" in family else torch.bfloat16, dynamic=dynamic, share=0.5) as case:
        check_with_loras(case, size=192, steps=1)
        assert not on_card.leftovers(case.model)


@pytest.mark.wide
@pytest.mark.interpreted
def test_packed_weights_and_their_loras_take_effect():
    with on_card.dynamic_vram(False):
        check_with_loras(packed_case("flux", 4, torch.bfloat16), size=192, steps=1)


@pytest.mark.interpreted(False)
def test_a_whole_step_replays_its_blocks_in_eight_bits():
    from devkit.card import control

    blocks = (nn.Sequential(nn.Linear(128, 128), nn.SiLU()) for _ in range(2))
    model, x = seeded(Stack(*blocks)).bfloat16(), noise(160, 128).bfloat16()
    fast = kiln.compile_module(copy.deepcopy(model), options=INT8 | {"mode": "reduce-overhead"})
    with int8.winning(), counted() as rose:
        results = [fast(x) for _ in range(5)]
        before = control.counters()["replays"]
        results.append(fast(x))
        assert control.counters()["replays"] == before + 1 and kiln.status()["int8"][-1]["blocks"] == 2
    assert rose["graph_calls"] == 12 and all(torch.equal(each, results[0]) for each in results)
    assert 4e-3 < relative_error(results[0], model(x)) < 0.05
    kiln.free_cache()
