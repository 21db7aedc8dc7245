"""The native kernels against torch's, on awkward shapes, and the choice between them."""

import math
import random
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, counted, noise, seeded
from kiln.engine.backends.cpu import tuning
from kiln.engine.runtime.engine import DEFAULT

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu" or sys.platform == "win32", reason="for a CPU outside Windows")

PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture
def tuner(nothing_cached):
    return DEFAULT.backend(torch.device("cpu")).kernel_tuner


@pytest.fixture(scope="module")
def native():
    from kiln.engine.backends.cpu import rules

    return rules.native_kernels


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def attention_type(request):
    from kiln.engine.backends.cpu import rules

    if request.param == torch.bfloat16 and not rules.has_bfloat16_vectors():
        pytest.skip("this processor computes bfloat16 attention another way")
    return request.param


@pytest.mark.parametrize("seed", range(16))
def test_attention(native, attention_type, seed):
    rng, is_exact = random.Random(seed), attention_type == torch.float32
    batch, heads = rng.randint(1, 2), rng.randint(1, 3)
    queries, keys = (rng.choice([1, 7, 64, 77, 130, 300]) for _ in range(2))
    width, value_width = rng.choice([3 if is_exact else 2, 40, 64, 128]), rng.choice([3, 40, 64, 128])
    q = (noise(batch, queries, heads, width + seed % 3, seed=1) * rng.choice([1, 30])).to(attention_type)
    q = q.transpose(1, 2)[..., seed % 3 :]
    k = noise(batch, heads, width, keys, seed=2).to(attention_type).transpose(2, 3)
    v = noise(1, heads, keys, value_width * 2, seed=3).to(attention_type)[..., :value_width].expand(batch, -1, -1, -1)
    scale = rng.choice([0.2, 0.2, -0.2])
    expected = (q.double() @ k.double().mT * scale).softmax(-1) @ v.double()
    error = relative_error(native("attention").attention(q, k, v, scale).transpose(1, 2), expected)
    # In bfloat16 the weights are rounded once, as in torch's kernel.
    assert error < (1e-5 if is_exact else 2**-9)


@pytest.mark.parametrize("keys", [200, 201])
def test_attention_does_not_hide_a_nan(native, attention_type, keys):
    q, k, v = (noise(1, 1, tokens, 8).to(attention_type) for tokens in (4, keys, keys))
    k[0, 0, 3, 0] = torch.nan
    assert native("attention").attention(q, k, v, 1.0).isnan().all()


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(2), x.tanh())


@pytest.mark.parametrize("width", [5, 6])
def test_a_graph_with_bfloat16_attention_of_an_odd_or_even_width(width):
    x = noise(2, 2, 9, width).bfloat16()
    with counted() as rise:
        assert relative_error(kiln.compile_module(Attention())(x), Attention()(x.double())) < 2**-7
    assert rise["graph_calls"] == 1


@pytest.mark.parametrize("seed", range(12))
def test_winograd(native, seed):
    rng = random.Random(seed)
    inner, outer = (rng.choice([16, 48, 64, 144]) for _ in range(2))
    x = noise(rng.randint(1, 3), inner, *(rng.choice([1, 3, 8, 13, 90]) for _ in range(2)))
    weight, bias = noise(outer, inner, 3, 3, seed=1), noise(outer, seed=2)
    weight = weight.to(PRECISIONS[seed % 3])
    actual = native("winograd").winograd(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    assert relative_error(actual, F.conv2d(x.double(), weight.double(), bias.double(), padding=1)) < 1e-5


@pytest.mark.parametrize("seed", range(18))
def test_matmul(native, seed):
    rng = random.Random(seed)
    inner, outer = rng.choice([1, 5, 64, 333, 1024, 1025, 2500]), rng.choice([1, 17, 64, 130, 320])
    x = noise(rng.randint(1, 3), rng.choice([1, 2, 47, 49, 95, 400]), inner)
    weight, bias = noise(outer, inner, seed=1).to(PRECISIONS[seed % 3]), noise(outer, seed=2)
    expected = F.linear(x.double(), weight.double(), bias.double())
    assert relative_error(native("matmul").matmul(x, weight, bias), expected) < 1e-5
    assert relative_error(native("matmul").matmul(x, weight, None), F.linear(x.double(), weight.double())) < 1e-5


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(("inner", "outer"), [(5, 17), (64, 1), (1024, 33), (2501, 430)])
def test_matmul_of_a_few_rows(native, dtype, inner, outer):
    weight, bias = noise(outer, inner, seed=1).to(dtype), noise(outer, seed=2)
    for rows in range(1, 6):
        x = noise(rows, inner)
        product = x.double() @ weight.double().T
        assert relative_error(native("matmul").matmul(x, weight, None), product) < 1e-5
        assert relative_error(native("matmul").matmul(x, weight, bias), product + bias) < 1e-5
    assert native("matmul").matmul(noise(0, inner), weight, bias).shape == (0, outer)


@pytest.mark.parametrize(("rows", "inner", "outer"), [(1, 5, 17), (3, 1030, 9), (49, 1025, 130), (7, 2500, 64)])
def test_matmul_of_int8_values_is_exact(native, rows, inner, outer):
    x, weight = ((noise(size, inner, seed=size) * 60).clamp(-128, 127).to(torch.int8) for size in (rows, outer))
    assert torch.equal(native("matmul").matmul(x.float(), weight, None).long(), x.long() @ weight.long().T)


def test_matmul_keeps_no_code_for_each_number_of_rows(native):
    x, weight, bias, resident = noise(400, 64), noise(64, 64), noise(64), []
    for rows in range(1, 400):
        native("matmul").matmul(x[:rows], weight, bias)
        resident.append(psutil.Process().memory_info().rss)
    assert resident[-1] - resident[100] < 5 * 2**20


class AllKernels(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.point = nn.Conv2d(16, 64, 3, padding=1, bias=False), nn.Conv2d(64, 64, 1)

    def forward(self, x):
        tokens = self.point(self.wide(x)).view(1, 1, 64, -1).transpose(2, 3)
        return F.scaled_dot_product_attention(tokens, tokens, tokens)


@pytest.mark.parametrize(
    ("dtype", "linear", "method", "tolerance"),
    [
        (torch.float32, "onednn", "linear", 1e-5),
        (torch.float32, "matmul", "matmul", 1e-5),
        (torch.float32, "torch", "attention", 1e-5),
        (torch.bfloat16, "matmul", "matmul", 2**-7),
    ],
)
def test_graphs_follow_the_remembered_choices(tmp_path, tuner, dtype, linear, method, tolerance):
    choices = {
        f"convolution {dtype} 32x32x16x64": "winograd",
        f"linear {dtype} 256x64x64": linear,
        f"attention {dtype} 1024x1024x40": "onednn",
    }
    for choice in choices.items():
        tuner.remember(*choice)
    module, x = seeded(AllKernels()).to(dtype), noise(1, 16, 33, 33).to(dtype)
    with counted() as rise:
        expected = module(x)
        assert relative_error(kiln.compile_module(module)(x), expected) < tolerance
    assert rise["graph_calls"] == 1
    assert {key: tuner.recall(key) for key in choices} == choices
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("*.kiln"))
    assert all(f"kernels.{name}(".encode() in stored for name in ("winograd", method, "attention"))
    assert (b"kernels.matmul(" in stored, b"kernels.linear(" in stored) == (linear == "matmul", linear == "onednn")


def test_tuning_gives_native_code_float32_whatever_the_default_type(tuner, monkeypatch):
    from kiln.engine.backends.cpu import rules

    given = {}

    def noting(name):
        return SimpleNamespace(**{name: lambda x, _, bias: given.setdefault(name, []).extend([x, bias])})

    def measure(key, candidates):
        for name in candidates.keys() & {"matmul", "winograd"}:
            candidates[name]()
        return "torch"

    monkeypatch.setattr(rules, "native_kernels", noting)
    monkeypatch.setattr(tuner, "choose", measure)
    rewrites, x, weight, image = (
        rules.Rules(tuner, False),
        noise(256, 256),
        noise(64, 64, 3, 3),
        noise(1, 64, 32, 32),
    )
    torch.set_default_dtype(torch.bfloat16)
    try:
        rewrites.linear(x, x)
        rewrites._integer_product(x, x.to(torch.int8))
        rewrites.convolution(image, weight, padding=(1, 1))
    finally:
        torch.set_default_dtype(torch.float32)
    assert (len(given["matmul"]), len(given["winograd"])) == (4, 2)
    assert {one.dtype for one in given["matmul"] + given["winograd"] if one is not None} == {torch.float32}


def test_the_faster_kernel_is_measured_once_and_a_missing_one_is_passed_over(tuner, tmp_path):
    from kiln.engine.backends.cpu.rules import Rules

    def missing():
        raise RuntimeError("not on this processor")

    candidates = {"torch": lambda: sum(range(200_000)), "missing": missing, "quick": lambda: None}
    assert Rules(tuner, False)._fastest("sum", lambda: candidates) == "quick"
    assert Rules(tuner, False)._fastest("sum", missing) == "quick"
    (stored,) = tmp_path.glob("*.kiln")
    stored.write_bytes(b"\0\0")
    assert Rules(tuner, False)._fastest("sum", lambda: candidates) == "quick"


@pytest.mark.parametrize(("share", "choice"), [(0.8, "other"), (1.2, "torch")])
@pytest.mark.parametrize("moment", [1, 2])
def test_one_fast_moment_of_the_machine_does_not_decide(tuner, monkeypatch, share, choice, moment):
    """The slower kernel gets the moment, and with it the best single time."""
    costs, timed = {"torch": 1e-3, "other": share * 1e-3}, []

    def seconds(_, name):
        timed.append(name)
        return costs[name] / (2 if name != choice and timed.count(name) == moment else 1)

    monkeypatch.setattr(tuning.ThreadClock, "seconds", seconds)
    assert tuner.choose("sum", {name: name for name in costs}) == choice


@pytest.mark.parametrize(
    ("costs", "choice", "timings_of_torch"),
    [
        ({"torch": 1e-3, "barely quicker": 0.97e-3}, "torch", 3),
        ({"torch": 1e-3, "quicker": 0.9e-3}, "quicker", 7),
        ({"torch": math.inf, "slow": 2, "quick": 1}, "quick", 3),
        ({"torch": 40, "quick": 1}, "quick", 3),
        ({"torch": math.inf, "missing": math.inf}, "torch", 1),
    ],
)
def test_close_missing_and_hopeless_kernels(tuner, monkeypatch, costs, choice, timings_of_torch):
    timed = []
    monkeypatch.setattr(tuning.ThreadClock, "seconds", lambda _, name: timed.append(name) or costs[name])
    assert tuner.choose("sum", {name: name for name in costs}) == choice
    assert timed.count("torch") == timings_of_torch
