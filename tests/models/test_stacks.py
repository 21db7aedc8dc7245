"""Packed weights, attention kernels and other packs' patches stay inside graphs, alone and together."""

import pytest
import torch

import kiln
from devkit.matrix import wide
from devkit.models import load_case, stacks
from devkit.models.adapters import with_lora
from devkit.models.checks import assert_differs, assert_matches, compiled, counting
from devkit.models.flops import flops_outside_graphs
from devkit.models.weights import noise

pytestmark = pytest.mark.interpreted


def assert_served(case, model, **options):
    fast = compiled(model, **options)
    done = assert_matches(lambda: case.sample(fast), case.sample(model))
    assert flops_outside_graphs(lambda: case.sample(fast)) < 0.05 * flops_outside_graphs(lambda: case.sample(model))
    return done


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=[pytest.mark.wide, pytest.mark.interpreted(False)])])
def test_packed_weights_are_unpacked_inside_graphs_with_any_lora(host, bits):
    case = stacks.packed_case("flux", bits)
    plain = case.sample()
    assert assert_served(case, case.model).call_outs == 0
    assert_differs(case.sample(with_lora(case.model)), plain)
    assert assert_served(case, with_lora(case.model)).call_outs == 0
    again = assert_served(case, with_lora(case.model, 0.4, seed=1))
    assert again.compiles + again.disk_loads == 0
    assert torch.equal(case.sample(), plain)


def test_weights_that_only_their_owner_can_unpack_come_from_its_cast(host):
    case = stacks.packed_case("wan", 8, unpack=stacks.unpacked_by_numpy)
    assert assert_served(case, case.model).call_outs


@pytest.mark.parametrize("family", ["flux", "sd15"])
def test_the_flag_for_sage_attention(host, family, monkeypatch):
    import comfy.ldm.flux.math
    import comfy.ldm.modules.attention as attention

    case, calls = load_case(family), []
    plain = case.sample()

    def sageattn(q, *args, **options):
        calls.append(q.shape)
        # The host then falls back to torch's attention.
        if family == "sd15" and q.shape[1] < 64:
            raise ValueError("unsupported")
        return stacks.native_attention(q, *args, **options)

    monkeypatch.setattr(attention, "sageattn", sageattn, raising=False)
    for module in (attention, comfy.ldm.flux.math):
        monkeypatch.setattr(module, "optimized_attention", attention.attention_sage)
    expected, eager_calls = case.sample(), list(calls)
    assert_differs(expected, plain)
    calls.clear()
    done = assert_matches(lambda: case.sample(compiled(case.model)), expected)
    assert calls == eager_calls and done.call_outs == len(calls)


@pytest.mark.wide
@pytest.mark.interpreted(False)
def test_a_whole_stack_is_compiled_once_for_all_sizes(host):
    case = stacks.packed_case("wan", 8)
    model = stacks.with_chunked_feed_forward(stacks.with_attention_override(with_lora(case.model)))
    for size in (64, 96):
        expected = case.sample(model, size=size)
        done = assert_matches(lambda size=size: case.sample(compiled(model, sizes="any-size"), size=size), expected)
        assert done.call_outs and (size == 64 or done.compiles + done.disk_loads == 0)


def test_a_replaced_attention_is_traced_and_takes_other_strengths_and_tensors(host):
    case = load_case("wan")
    width, previous = case.model.model.diffusion_model.dim, case.sample()
    for seed, (scale, limit) in enumerate([(5.0, 2.5), (3.0, 1.5)]):
        model = stacks.with_negative_guidance(case.model, noise("negative", (1, 8, width), seed), scale, limit)
        assert_differs(case.sample(model), previous)
        previous, done = case.sample(model), assert_served(case, model)
        assert done.call_outs == 0 and (seed == 0 or done.compiles + done.disk_loads == 0)


def test_the_look_ahead_gets_past_packed_weights_and_attention_kernels(host, monkeypatch, tmp_path):
    from kiln.engine.compile.look_ahead import LookAhead

    case, ends = stacks.packed_case("flux", 8), []
    monkeypatch.setattr(LookAhead, "run", lambda *args, run=LookAhead.run: ends.append(run(*args)))
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    kiln.free_cache()
    with counting() as done:
        case.sample(compiled(stacks.with_attention_override(case.model)), steps=1)
    # It needs one call of the kernel to go by. After that no graph is missing, and none was built in vain.
    assert ends == [False, True] and done.compiles == len(kiln.status()["graphs"])
    kiln.free_cache()


@pytest.mark.parametrize("how", ["blocks", "forward", *wide("model", "around")])
def test_kiln_steps_aside_for_another_packs_compile_node(host, how, caplog):
    case, graphs = load_case("flux"), []
    caplog.set_level("INFO", "kiln")
    expected, model = case.sample(steps=1), compiled(case.model)
    path = {"model": "diffusion_model", "blocks": "diffusion_model.single_blocks.0"}.get(how)
    path = path or "diffusion_model." + ("single_blocks.0.forward" if how == "forward" else "forward_orig")
    model.add_object_patch(
        path, torch.compile(model.get_model_object(path), backend=lambda g, _: graphs.append(g) or g)
    )
    try:
        with counting() as done:
            torch.testing.assert_close(case.sample(model, steps=1), expected)
    finally:
        torch.compiler.reset()
    assert graphs and not done.graph_calls and "torch.compile runs this model" in caplog.text
    assert not any("kiln" in (node.meta.get("stack_trace") or "") for graph in graphs for node in graph.graph.nodes)
    assert_matches(lambda: case.sample(compiled(case.model), steps=1), expected)
