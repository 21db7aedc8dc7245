"""Quantised weights run inside graphs, and kinds of weight that Kiln does not know run in their owner's code."""

import gc
import sys
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from devkit.matrix import wide
from devkit.meter import TOLERANCE, relative_error
from devkit.models import load_case, model_file, with_lora
from devkit.models.checks import assert_differs, assert_matches, compiled, counting
from kiln.engine.ir import execute
from kiln.engine.runtime.dispatch import Dispatcher


def wide_copies(shape):
    """How many live tensors could be a dequantised weight of this shape."""
    gc.collect()
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    return sum(tensor.shape in (shape, shape[::-1]) and tensor.element_size() > 1 for tensor in tensors)


@pytest.mark.parametrize("family", ["flux_fp8", *wide("flux_fp8_scaled")])
def test_quantised_weights_run_in_graphs_with_and_without_a_lora(host, family):
    case = load_case(family)
    plain = case.sample()
    assert_differs(plain, load_case("flux").sample())
    layer = case.model.model.diffusion_model.single_blocks[0].linear1
    copies = wide_copies(layer.weight.shape)

    model = compiled(case.model)
    assert_matches(lambda: case.sample(model), plain)
    for strength in (1.0, 0.5):
        expected = case.sample(with_lora(case.model, strength))
        assert_differs(expected, plain)
        patched = with_lora(model, strength)
        assert assert_matches(lambda: case.sample(patched), expected).compiles == 0  # noqa: B023

    assert getattr(layer.weight, "_qdata", layer.weight).element_size() == 1
    assert wide_copies(layer.weight.shape) <= copies


def with_float_activations(x, weight, weight_scale, bias=None, *args, **kwargs):
    return torch.nn.functional.linear(x, weight.to(x.dtype) * weight_scale, bias)


def worst_share_of_quantising(case, model, monkeypatch):
    """Each block call's distance from the host's, as a share of what quantising its activations changes.

    Over a whole sampling run, one activation that rounds the other way grows into nearly that whole effect.
    """
    from comfy_kitchen.backends import eager

    shares, call = [], Dispatcher.call

    def comparing(self, module, path, args, kwargs):
        def on_host():
            own_args, own_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            return tree_leaves(type(module).forward(module, *own_args, **own_kwargs))

        expected = on_host()
        with mock.patch.object(eager, "int8_linear", with_float_activations):
            effects = list(map(relative_error, on_host(), expected))
        actual = call(self, module, path, args, kwargs)
        for mine, theirs, effect in zip(tree_leaves(actual), expected, effects, strict=True):
            shares.append(relative_error(mine, theirs) / max(effect, TOLERANCE))
        return actual

    with monkeypatch.context() as patch, counting() as done:
        patch.setattr(Dispatcher, "call", comparing)
        case.sample(model)
    assert done.graph_calls and not done.eager_calls
    return max(shares)


def test_int8_blocks_round_their_activations_as_the_host_does_with_and_without_a_lora(host, monkeypatch):
    case = load_case("flux_int8")
    layer = case.model.model.diffusion_model.single_blocks[0].linear1
    plain, copies, model = case.sample(), wide_copies(layer.weight.shape), compiled(case.model)
    assert worst_share_of_quantising(case, model, monkeypatch) < 0.5
    for strength in (1.0, 0.5):
        expected = case.sample(with_lora(case.model, strength))
        with counting() as done:
            assert worst_share_of_quantising(case, with_lora(model, strength), monkeypatch) < 0.5
            actual = case.sample(with_lora(model, strength))
        assert not done.compiles and relative_error(actual, expected) < relative_error(plain, expected) / 10
    assert layer.weight._qdata.element_size() == 1 and wide_copies(layer.weight.shape) <= copies


@pytest.mark.interpreted
def test_that_measure_catches_a_graph_that_ignores_the_quantisation(host, monkeypatch):
    case, call = load_case("flux_int8"), execute.call
    model = compiled(case.model)
    assert worst_share_of_quantising(case, model, monkeypatch) < 0.5

    def ignoring(name, args, kwargs):
        return with_float_activations(*args) if "int8_linear" in name else call(name, args, kwargs)

    monkeypatch.setattr(execute, "call", ignoring)
    assert worst_share_of_quantising(case, model, monkeypatch) > 0.9


@pytest.mark.skipif(sys.platform == "win32", reason="Kiln's own libraries are not built there")
@pytest.mark.parametrize("family", ["flux_fp8", "flux_fp8_scaled"])
def test_a_cpu_widens_fp8_weights_by_table(host, family, monkeypatch):
    from kiln.engine.backends.cpu import widen

    case = load_case(family)
    expected, model, table, used = case.sample(), compiled(case.model), widen._table, []
    monkeypatch.setattr(widen, "_table", lambda *kinds: used.append(kinds) or table(*kinds))
    assert_matches(lambda: case.sample(model), expected)
    assert set(used) == {(torch.float8_e4m3fn, torch.float32)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux_fp8_scaled", *wide("flux_fp8")])
def test_fp8_arithmetic_is_traced_as_a_recent_gpu_would_run_it(host, family, monkeypatch):
    """Here the activations are quantised too, so one rounding that falls the other way moves the result."""
    import comfy.model_management
    import comfy.sd

    case = load_case(family)
    widened = case.sample()
    monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda device=None: True)
    fast = {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True} if family == "flux_fp8" else {}
    with torch.inference_mode():
        model = comfy.sd.load_diffusion_model(str(model_file(family)), fast)
    expected = case.sample(model)
    assert_differs(expected, widened)
    assert_matches(lambda: case.sample(compiled(model)), expected, tolerance=relative_error(expected, widened) / 2)


class Packed(torch.Tensor):
    """Stores twice the weight, which only its own `__torch_function__` knows."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.linear:
                args = (args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
            return func(*args, **kwargs or {})


class NumpyLinear(torch.nn.Module):
    """Unpacks its weight outside torch, as loaders of other file formats do."""

    def __init__(self, layer):
        super().__init__()
        self.packed, self.bias = torch.nn.Parameter(layer.weight * 4, requires_grad=False), layer.bias

    def forward(self, x):
        return torch.nn.functional.linear(x, torch.from_numpy(self.packed.numpy() / 2), self.bias)


@pytest.mark.interpreted
@pytest.mark.parametrize("kind", ["tensor", "layer"])
def test_an_unknown_kind_of_weight_is_run_by_its_owner(host, kind):
    case = load_case("flux")
    model = compiled(case.model)
    plain = case.sample(model)
    block = case.model.model.diffusion_model.single_blocks[1]
    with torch.inference_mode():
        if kind == "tensor":
            block.linear2._parameters["weight"] = (block.linear2.weight * 4).as_subclass(Packed)
        else:
            block.linear2 = NumpyLinear(block.linear2)
    expected = case.sample()
    assert_differs(expected, plain)

    assert bool(assert_matches(lambda: case.sample(model), expected).call_outs) == (kind == "layer")
