"""fp8 arithmetic and dynamic VRAM on a real card, in servers that start as a user's does."""

import pytest

from devkit import prompts
from devkit.meter import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def check_with_a_lora(server, family, **settings):
    """Half precision rounds differently in a graph, so the bound is a share of what the LoRA itself changes."""

    def sample(*chain, seed=0):
        return server.latent(server.run(prompts.sampling(family, *chain, seed=seed, **settings)))

    def second_run(*chain):
        # Under dynamic VRAM the host's first step uses patched weights that it has not yet rounded.
        sample(*chain, seed=1)
        return sample(*chain)

    lora, kiln = prompts.lora(family, 2.0), prompts.compile_model(on_failure="stop")
    plain, patched = second_run(), second_run(lora)
    effect = relative_error(patched, plain)
    assert effect > 0.05
    before = server.status()["counters"]
    assert relative_error(second_run(kiln), plain) < effect / 4
    assert relative_error(second_run(kiln, lora), patched) < effect / 4
    compiles = server.status()["counters"]["compiles"]
    sample(kiln, prompts.lora(family, 0.5))
    status = server.status()
    assert status["counters"]["graph_calls"] > before["graph_calls"]
    assert status["counters"]["eager_calls"] == before["eager_calls"], status["fallbacks"]
    assert status["counters"]["compiles"] == compiles


@pytest.mark.parametrize(
    ("family", "weight_dtype"),
    [("flux_fp8", None), ("flux_fp8", "fp8_e4m3fn_fast"), ("flux_fp8_scaled", None), ("flux_int8", None)],
)
def test_quantised_weights_with_a_lora(start_server, family, weight_dtype):
    check_with_a_lora(start_server(cpu=False, args=["--disable-dynamic-vram"]), family, weight_dtype=weight_dtype)


@pytest.mark.parametrize("family", ["flux", "flux_fp8_scaled"])
def test_dynamic_vram_with_a_lora(start_server, family):
    server = start_server(cpu=False)
    server.run(prompts.sampling(family))
    if "prepared for dynamic VRAM loading" not in server.log():
        pytest.skip("the host does not use dynamic VRAM on this card")
    check_with_a_lora(server, family)


def test_weights_that_stay_in_ram_with_a_lora(start_server):
    check_with_a_lora(start_server(cpu=False, args=["--novram"]), "flux")
