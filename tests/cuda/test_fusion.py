"""The GPU's passes against the host's operators, at odd shapes and strides, with the launches that they leave."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.models import on_card
from devkit.toys import Residual, counted, noise, seeded
from kiln.engine.backends.cuda.epilogues import GeluEpilogue
from kiln.engine.backends.cuda.joined_linears import JoinedLinears
from kiln.engine.backends.cuda.write_back import deferred, with_updates
from kiln.engine.backends.executable import write_into
from kiln.engine.ir import execute
from kiln.engine.passes.joins import JoinedLast, SeparateLinears
from kiln.engine.runtime import execution
from kiln.engine.trace.host import Host
from kiln.engine.trace.tracer import trace


@pytest.fixture(autouse=True)
def no_audit(monkeypatch):
    """Its launches would count."""
    monkeypatch.setenv("KILN_AUDIT", "off")


def strided(*shape, seed=0, dtype=torch.float32):
    """With its dimensions in some other order, and gaps."""
    order = random.Random(seed).sample(range(len(shape)), len(shape))
    stored = noise(*(shape[dim] + 1 for dim in order), seed=seed).to(dtype)
    return stored[tuple(slice(shape[dim]) for dim in order)].permute([order.index(dim) for dim in range(len(shape))])


def traced(module, *args):
    with torch.no_grad():
        found = trace(Host(), module, args, {})
        return found.program, list(found.pick_inputs([*found.match(module, args, {}), None, *found.literals]))


def assert_rewritten(change, module, *args, tolerance=1e-5):
    program, inputs = traced(module, *args)
    changed = change(program)
    assert changed.inputs == program.inputs
    for result, expected in zip(execute.run(changed, inputs), execute.run(program, inputs), strict=True):
        assert relative_error(result, expected) < tolerance
    return [name for name, *_ in changed.ops]


def launches(module, *args, tolerance=1e-4, sizes="per-resolution"):
    """The names of a steady call's launches."""
    from devkit.card import control

    fast, names = kiln.compile_module(copy.deepcopy(module), options={"sizes": sizes}), []
    copies = [[execute.copy_like(each, each) for each in args] for _ in range(3)]
    with counted() as rose:
        fast(*copies[0])
        with control.clock(lambda launch: names.append("triton" if launch.programs else launch.name) or 1):
            result = fast(*copies[1])
        expected = module(*copies[2])
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)
    assert all(
        relative_error(*pair) < tolerance for pair in zip([result, *copies[1]], [expected, *copies[2]], strict=True)
    )
    return names


def rotated(x, angles):
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    result = angles[..., 0] * pairs[..., 0]
    result.addcmul_(angles[..., 1], pairs[..., 1])
    return result.reshape(*x.shape).type_as(x)


class TwoStreams(Residual):
    def __init__(self, twist=None):
        super().__init__(16)
        self.twist = twist

    def forward(self, text, image, angles, values):
        parts = [F.rms_norm(each, (16,), self.norm.weight) for each in (text, image)]
        joined = torch.cat(parts, 2)
        if self.twist == "a part is written to":
            parts[0].mul_(2)
        if self.twist == "the whole is written to":
            joined[:, :, 1] = 0
        queries = rotated(joined, angles)
        if self.twist == "the result is written to":
            queries[..., 0] *= 3
        if self.twist == "tokens are mixed":
            queries = queries + queries.flip(2)
        keys = rotated(torch.cat([F.rms_norm(each, (16,), self.norm.bias) for each in (text, image)], 2), angles)
        return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).reshape(len(text), -1, 48) * 2


def streams(seed, make=strided):
    rng = random.Random(seed)
    batch, text, image = rng.choice([1, 2]), rng.choice([1, 3, 7]), rng.randint(2, 11)
    shapes = [(batch, 3, text, 16), (batch, 3, image, 16), (1, 1, text + image, 8, 2, 2), (batch, 3, text + image, 16)]
    return [make(*shape, seed=seed + number) for number, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "twist", [None, "a part is written to", "the whole is written to", "the result is written to", "tokens are mixed"]
)
def test_joining_last_changes_no_result(twist, seed):
    names = assert_rewritten(JoinedLast(), seeded(TwoStreams(twist)), *streams(seed))
    assert names.count("aten.cat.default") == (
        3 if twist in ("the whole is written to", "the result is written to") else 4
    )


class Parallel(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.wide, self.narrow = nn.Linear(32, 96 + 64, bias), nn.Linear(32 + 64, 32, bias)

    def forward(self, x, gate):
        heads, hidden = self.wide(F.layer_norm(x, (32,))).split([96, 64], -1)
        q, k, v = heads.view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1, 32)
        x += self.narrow(torch.cat([attended, F.gelu(hidden, approximate="tanh")], 2)) * gate.tanh()
        return x


@pytest.mark.parametrize("seed", range(4))
def test_separate_linears_and_their_epilogue_change_no_result(seed):
    shape, module = (1 + seed % 2, 3 + 4 * seed, 32), seeded(Parallel(bias=seed != 3))
    names = assert_rewritten(SeparateLinears(), module, strided(*shape, seed=seed), noise(32))
    assert names.count("aten.linear.default") == 4 and "aten.cat.default" not in names
    arguments = strided(*shape, seed=seed, dtype=torch.bfloat16), noise(32).bfloat16()
    names = assert_rewritten(
        lambda p: GeluEpilogue()(SeparateLinears()(p)), module.bfloat16(), *arguments, tolerance=1e-2
    )
    assert ("aten.gelu.default" in names) == (seed == 3)


@pytest.mark.mock_card
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_a_parallel_block_copies_nothing(sizes):
    arguments = noise(2, 13, 32).bfloat16(), noise(32).bfloat16()
    names = launches(seeded(Parallel()).bfloat16(), *arguments, tolerance=1e-2, sizes=sizes)
    assert "copy_" not in names and names[-1] == "addcmul" and names.count("triton") <= 3


@pytest.mark.mock_card
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_each_streams_norm_fuses_with_its_rotation(sizes):
    assert launches(seeded(TwoStreams()), *streams(5, noise), sizes=sizes).count("triton") <= 3


@pytest.mark.mock_card
def test_roundings_do_not_cut_a_fused_kernel_in_two():
    from devkit.card import control
    from devkit.models.checks import compiled

    with on_card.loaded("flux", torch.bfloat16) as case:
        fast, counts = compiled(case.model), []
        case.sample(fast, steps=4, callback=lambda *_: counts.append(control.counters()["triton"]))
    assert 0 < counts[-1] - counts[-2] <= 27


class JoinedValues(nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.twist = twist
        self.text, self.image = nn.Linear(24, 96, twist != "no bias"), nn.Linear(32, 96, twist != "no bias")

    def forward(self, text, image):
        def heads(x):
            return x.view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)

        later = self.image(image.sin())
        q, k, v = heads(later)
        if self.twist == "an input is written to":
            text.mul_(2)
        if self.twist == "one layer needs the other":
            text = text + later.mean()
        first = heads(self.text(text.cos()))
        if self.twist == "the values are written to":
            v.mul_(2)
        values = torch.cat([first[1 if self.twist == "other columns" else 2], v], 2)
        result = F.scaled_dot_product_attention(q, torch.cat([first[1].tanh(), k.tanh()], 2), values)
        return result + later.view(-1, 96)[-1, :16] if self.twist == "the batch is flattened" else result


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (1, 7), (3, 5)])
@pytest.mark.parametrize(
    "twist",
    [
        None,
        "no bias",
        "the batch is flattened",
        "an input is written to",
        "one layer needs the other",
        "the values are written to",
        "other columns",
    ],
)
def test_layers_write_into_joined_values_only_where_nothing_can_tell(twist, batch, tokens):
    arguments = noise(batch, tokens, 24), noise(batch, 9, 32, seed=1)
    names = assert_rewritten(JoinedLinears(), seeded(JoinedValues(twist)), *arguments)
    is_joined = twist in (None, "no bias") or (twist, batch) == ("the batch is flattened", 1)
    assert names.count("aten.cat.default") == 2 - is_joined


@pytest.mark.mock_card
@pytest.mark.parametrize("sizes", ["per-resolution", "any-size"])
def test_joining_the_values_of_two_streams_copies_nothing(sizes):
    names = launches(seeded(JoinedValues()), noise(2, 5, 24), noise(2, 11, 32, seed=1), sizes=sizes)
    # The two inputs, and the keys.
    assert names.count("triton") == 3 and "copy_" not in names and "cat" not in names


class Writes(Residual):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x, other):
        y = self.layer(x)
        if self.kind == "twice":
            x.mul_(2)
        step = y * (self.norm.weight if self.kind == "by a weight" else other.cos())
        if self.kind == "a factor changes":
            y.add_(1)
        row = x[0]
        x += y if self.kind == "no factor" else other if self.kind == "an argument" else step
        return row * 2 if self.kind == "read afterwards" else y + 1


@pytest.mark.parametrize(
    "kind", ["gated", "twice", "no factor", "by a weight", "a factor changes", "an argument", "read afterwards"]
)
def test_a_write_is_deferred_only_where_nothing_can_tell(kind):
    program, inputs = traced(seeded(Writes(kind)), strided(5, 64), noise(5, 64, seed=1))
    expected, (shorter, recipe) = execute.run(program, inputs), deferred(program)
    assert (recipe is None) == (kind in ("an argument", "read afterwards"))
    if recipe:
        result, update = with_updates(execute.run(shorter, inputs), recipe)
        write_into(target := inputs[program.written[0]], update)
        assert relative_error(target, expected[1]) < 1e-6 and torch.equal(result, expected[0])


def test_a_call_that_fails_after_its_graph_has_left_the_argument_alone(monkeypatch):
    module, x, other = seeded(Writes("twice")), noise(5, 64), noise(5, 64, seed=1)
    fast, failures = kiln.compile_module(copy.deepcopy(module)), [torch.OutOfMemoryError("CUDA out of memory")]

    def as_types(*args, original=execution.as_types):
        if failures:
            raise failures.pop()
        return original(*args)

    with counted() as rose:
        fast(x.clone(), other)
        monkeypatch.setattr(execution, "as_types", as_types)
        fast(actual := x.clone(), other)
        module(x, other)
    assert not failures and rose["graph_calls"] == 2 and relative_error(actual, x) < 1e-5


class Calling(Residual):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(self, *args)


def adaln(block, x, scale):
    return torch.ops.comfy_kitchen.adaln(x.sin(), scale, scale * 2, 1e-6).cos()


def rms_adaln(block, x, scale):
    return torch.ops.comfy_kitchen.rms_adaln(x.sin(), scale, scale * 2, 1e-6).cos()


def rope_in_place(block, x, scale):
    torch.ops.comfy_kitchen.apply_rope1_((y := x.sin()).view(2, -1, 2, 32), scale.view(2, 1, 1, 16, 2, 2))
    return y.cos()


def norm_and_rope_in_place(block, x, scale):
    q, k = (each.view(2, -1, 2, 32) for each in (x.sin(), x.cos()))
    torch.ops.comfy_kitchen.rms_rope_(q, k, scale.view(2, 1, 1, 16, 2, 2), block.norm.weight[:32])
    return q * k


def modulated_norm(block, x, scale):
    return torch.addcmul(scale, block.norm(x), 1 + scale)


def group_norm_and_silu(block, x, scale):
    return F.silu(F.group_norm(x.view(2, 8, -1), 2, block.norm.weight[:8], block.norm.bias[:8]))


def gated_residual(block, x, scale):
    return x + x.flip(1) * scale


@pytest.mark.mock_card
@pytest.mark.parametrize(
    "function",
    [adaln, rms_adaln, rope_in_place, norm_and_rope_in_place, modulated_norm, group_norm_and_silu, gated_residual],
    ids=lambda function: function.__name__,
)
def test_elementwise_work_around_a_norm_or_a_rotation_is_one_kernel(function):
    on_card.start_host()
    assert launches(seeded(Calling(function)), noise(2, 7, 64), noise(2, 1, 64, seed=1)) == ["triton"]


def to_fp8(block, x, scale):
    return torch.ops.comfy_kitchen.quantize_fp8(block.norm(x) * 300, scale, 5)


@pytest.mark.mock_card
def test_fp8_is_made_by_the_kernel_that_makes_the_activation():
    on_card.start_host()
    assert launches(seeded(Calling(to_fp8)), strided(3, 7, 64), noise(1).abs().squeeze(), tolerance=1e-3) == ["triton"]


def int8_layer(block, x, weight, scale):
    bias = block.norm.bias.repeat(2)[: len(weight)]
    return torch.ops.comfy_kitchen.int8_linear(block.norm(x), weight, scale, bias, 0).tanh()


@pytest.mark.mock_card
@pytest.mark.parametrize(("rows", "outputs", "is_opened"), [(19, 40, True), (3, 40, False), (19, 128, False)])
def test_an_int8_layer_is_its_product_and_the_kernels_on_either_side(rows, outputs, is_opened):
    on_card.start_host()
    weight, scale = (noise(outputs, 64) * 30).to(torch.int8), noise(outputs, 1).abs() / 300
    names = launches(seeded(Calling(int8_layer)), noise(2, rows, 64), weight, scale, tolerance=1e-3)
    assert (names == ["triton", "_int_mm", "triton"]) == is_opened
