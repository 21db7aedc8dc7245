"""The compiled eight-bit kernels, against the same arithmetic written out plainly."""

import pytest
import torch
from torch import nn

import kiln
from devkit import int8
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.toys import counted, noise, seeded

pytestmark = pytest.mark.usefixtures("eight_bits_win")

OPTIONS = {"precision": "int8", "on_failure": "stop"}


@pytest.fixture
def eight_bits_win():
    with int8.winning():
        yield
    kiln.free_cache()


def in_eight_bits(layer, x):
    with counted() as rose:
        result = layer(x)
    assert (rose["graph_calls"], rose["eager_calls"]) == (1, 0) and kiln.status()["int8"][-1]["blocks"] == 1
    return result.cpu().double()


def assert_tight(actual, x, layer):
    """Nearly every row is equal up to its last rounding. In the others one number has fallen on a tie."""
    expected, one_step = int8.plain_linear(x, layer.weight, layer.bias)
    rounding = torch.finfo(x.dtype).eps * (expected.abs() + 4 * expected.abs().mean())
    off = (actual - expected).abs() - rounding
    assert (off <= 4 * one_step).all() and (off <= 0).double().mean() > 0.9
    # Far tighter than what quantising does.
    exact = nn.functional.linear(
        *(each if each is None else each.cpu().double() for each in (x, layer.weight, layer.bias))
    )
    assert relative_error(actual, expected) < relative_error(expected, exact) / 8 + torch.finfo(x.dtype).eps / 2


LAYOUTS = {
    "batched": lambda width: noise(3, 47, width),
    "sliced": lambda width: noise(131, width + 9)[:, 5:-4],
    "transposed": lambda width: noise(width, 133).t(),
}


@pytest.mark.parametrize(
    ("dtype", "layout", "has_bias"),
    [(torch.float32, "sliced", True), (torch.bfloat16, "batched", False), *wide((torch.float16, "transposed", True))],
    ids=str,
)
def test_a_kernel_matches_its_definition_at_odd_shapes_and_strides(dtype, layout, has_bias):
    layer = kiln.compile_module(seeded(nn.Linear(176, 136, has_bias)).to(dtype), options=OPTIONS)
    x = LAYOUTS[layout](176)
    x = torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=x.device).copy_(x)
    assert_tight(in_eight_bits(layer, x), x, layer)


def test_a_graph_for_any_size_matches_too():
    layer = kiln.compile_module(seeded(nn.Linear(176, 136)), options=OPTIONS | {"sizes": "any-size"})
    in_eight_bits(layer, noise(130, 176))
    with counted() as rose:
        assert_tight(in_eight_bits(layer, x := noise(203, 176, seed=1)), x, layer)
    assert not rose["compiles"]


@pytest.mark.parametrize("is_first_call", [True, False])
def test_zeros_infinities_and_nan_stay_in_their_rows(is_first_call):
    layer, x = seeded(nn.Linear(176, 136), seed=is_first_call), LAYOUTS["sliced"](176)
    layer.weight[7] = 0
    kiln.compile_module(layer, options=OPTIONS)
    if not is_first_call:
        in_eight_bits(layer, x)
    x[0], x[1, 3], x[2, 100], x[3, 175] = 0, torch.inf, -torch.inf, torch.nan
    with torch.no_grad():
        actual, expected = in_eight_bits(layer, x), layer.forward(x).cpu().double()
    assert torch.equal(actual[0], expected[0]) and torch.equal(actual[4:, 7], expected[4:, 7])
    assert torch.equal(actual.isfinite(), expected.isfinite()) and actual[3].isnan().all()
    # The sign is the weight's, wherever that is more than its own quantising.
    for row, column in ((1, 3), (2, 100)):
        is_clear = layer.weight[:, column].abs().cpu() > 0.003
        assert is_clear.sum() > 100 and torch.equal(actual[row, is_clear], expected[row, is_clear])
    assert actual[1:3, 7].isnan().all() and expected[1:3, 7].isnan().all()
    assert relative_error(actual[4:], expected[4:]) < 0.02
