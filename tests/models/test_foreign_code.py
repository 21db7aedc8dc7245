"""Other packs' code inside blocks, values that never settle, Cancel, and the user's choice of attention."""

from pathlib import Path

import pytest
import torch

from devkit import prompts
from devkit.meter import relative_error
from devkit.models import load_case
from devkit.models.checks import TOLERANCE, assert_differs, assert_matches, compiled, counting
from devkit.models.flops import flops_outside_graphs

pytestmark = pytest.mark.interpreted

PACK = Path(__file__).with_name("attention_pack")


def test_an_attention_patch_with_state_is_called_from_its_blocks_graph(host):
    from attention_pack import ApplyImagePrompt

    case = load_case("sd15")

    def sample(model, end_at=0.4):
        return case.sample(ApplyImagePrompt().apply(model, 1.0, end_at)[0], steps=4)

    expected = sample(case.model)
    assert_differs(expected, case.sample(steps=4))
    assert_differs(expected, sample(case.model, end_at=1.0))
    model = compiled(case.model)
    assert assert_matches(lambda: sample(model), expected).call_outs == 4
    assert flops_outside_graphs(lambda: sample(model)) < 0.05 * flops_outside_graphs(lambda: sample(case.model))


def test_a_unets_transformers_share_a_trace_unless_a_patch_asks_which_one_it_is_in(host):
    from kiln import free_cache

    case = load_case("sdxl")
    blocks = sum(type(each).__name__ == "BasicTransformerBlock" for each in case.model.model.modules())

    def traces(patch):
        model = case.model.clone()
        model.set_model_attn2_output_patch(patch)
        assert_differs(expected := case.sample(model), case.sample())
        free_cache()
        return assert_matches(lambda: case.sample(compiled(model)), expected).traces

    def by_place(out, options):
        return out * (1 + options["block"][1] + options["block_index"] / 2 + options["transformer_index"] / 4)

    assert traces(by_place) - traces(lambda out, options: out * 3) == blocks - 1 > 5


@pytest.mark.wide
def test_the_attention_pack_in_a_server_that_was_started_with_split_attention(start_server):
    """Split attention asks for the free memory at each call, so the host has to go on running it."""
    server = start_server(packs={"image_prompt": PACK}, args=["--use-split-cross-attention"])

    def sample(*chain):
        return server.latent(server.run(prompts.sampling("sd15", *chain, steps=4)))

    def patch(weight):
        return prompts.node("ApplyImagePrompt", weight=weight, end_at=0.4)

    plain, expected = sample(), sample(patch(1.0))
    assert_differs(expected, plain)
    kiln = prompts.compile_model(sizes="per-resolution")
    assert relative_error(sample(kiln, patch(1.0)), expected) < TOLERANCE
    assert relative_error(sample(kiln), plain) < TOLERANCE
    status = server.status()
    assert status["counters"]["graph_calls"] > 0
    reasons = {entry["block"]: entry["reason"] for entry in status["fallbacks"]}
    assert "get_free_memory" in reasons["input_blocks.1.1.transformer_blocks.0.attn1"]


def test_sub_quadratic_attention_is_kept_when_the_user_asks_for_it(host, monkeypatch):
    from comfy.cli_args import args

    from kiln import free_cache

    case = load_case("sd15")
    monkeypatch.setattr(args, "use_quad_cross_attention", True)
    # The flag cannot change while a server runs, so no guard reads it.
    free_cache()
    try:
        done = assert_matches(lambda: case.sample(compiled(case.model)), case.sample(), whole=False)
    finally:
        free_cache()
    assert "get_free_memory" in done.reasons["middle_block.1.transformer_blocks.0.attn1"]


def test_verification_runs_the_default_attention_in_small_chunks_and_puts_it_back(host, tmp_path, monkeypatch):
    import comfy.ldm.modules.attention as attention

    from devkit.lab import copy_of_cache
    from kiln import free_cache
    from kiln.engine.hosts.comfy import attention as kilns

    case, chunked, chunks = load_case("flux"), attention.efficient_dot_product_attention, []
    expected, model = case.sample(), compiled(case.model)
    case.sample(model)

    def noting(*args, **settings):
        chunks.append(settings["query_chunk_size"])
        return chunked(*args, **settings)

    # Passes are remembered as entries that hold a signature and nothing else.
    for file in copy_of_cache(tmp_path).glob("*.kiln"):
        if file.stat().st_size == 32:
            file.unlink()
    free_cache()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(attention, "efficient_dot_product_attention", noting)
    monkeypatch.setattr(kilns, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(kilns, "_FEWEST_QUERIES", 5)
    assert assert_matches(lambda: case.sample(model), expected).verifications
    assert set(chunks) == {5} and attention.efficient_dot_product_attention is noting


def test_upcast_attention_is_kept_when_the_user_asks_for_it(host, monkeypatch):
    import comfy.ldm.modules.attention as attention
    import comfy.ops

    from kiln.engine.hosts.comfy.host import HOST
    from kiln.engine.trace.tracer import trace

    layer = attention.CrossAttention(32, heads=2, dim_head=16, dtype=torch.float16, operations=comfy.ops.manual_cast)
    x = torch.ones(1, 8, 32, dtype=torch.float16)
    usual = trace(HOST, layer, (x,), {})
    monkeypatch.setattr(attention, "FORCE_UPCAST_ATTENTION_DTYPE", {torch.float16: torch.float32})
    assert usual.match(layer, (x,), {}) is None
    assert "float32" not in repr(usual.program.ops)
    assert "float32" in repr(trace(HOST, layer, (x,), {}).program.ops)


@pytest.mark.parametrize("use", ["factor", "term"])
def test_a_value_that_changes_at_every_step_is_not_compiled_at_every_step(host, use):
    case = load_case("flux")

    class Scheduled(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.value = layer, 0.0

        def forward(self, x):
            return self.layer(x) * self.value if use == "factor" else self.layer(x) + self.value

    plain, steps = case.sample(steps=24), 24
    final = case.model.model.diffusion_model.final_layer
    final.linear = scheduled = Scheduled(final.linear)

    def set_value(apply, arguments):
        scheduled.value = 0.5 + float(arguments["timestep"][0])
        return apply(arguments["input"], arguments["timestep"], **arguments["c"])

    case.model.set_model_unet_function_wrapper(set_value)
    expected = case.sample(steps=steps)
    assert_differs(expected, plain)
    model = compiled(case.model)
    case.sample(compiled(load_case("flux").model))
    done = assert_matches(lambda: case.sample(model, steps=steps), expected, whole=False)
    # Two graphs for the block and two for the changing child, then one for each of the layers that are left.
    assert done.compiles + done.disk_loads <= 6
    assert "changes from call to call" in done.reasons["final_layer"]
    assert all(block.startswith("final_layer") for block in done.reasons)


def test_cancel_stops_a_compiled_run_between_blocks(host):
    import comfy.model_management as management

    case = load_case("flux")
    model, network = compiled(case.model), case.model.model.diffusion_model
    expected, finished = case.sample(), []
    assert_matches(lambda: case.sample(model), expected)
    hooks = [
        network.double_blocks[0].register_forward_hook(lambda *_: management.interrupt_current_processing()),
        *(block.register_forward_hook(lambda block, *_: finished.append(block)) for block in network.double_blocks),
    ]
    with counting() as done, pytest.raises(management.InterruptProcessingException):
        case.sample(model)
    assert finished == [network.double_blocks[0]]
    assert done.graph_calls > 0 and done.eager_calls == done.fallbacks == 0
    assert not any("forward" in vars(module) for module in network.modules())

    for hook in hooks:
        hook.remove()
    assert assert_matches(lambda: case.sample(model), expected).compiles == 0
