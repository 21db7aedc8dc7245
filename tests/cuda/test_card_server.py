"""The main job, in servers that start as a user's does."""

import pytest
import torch

from devkit import card, prompts
from devkit.meter import relative_error

pytestmark = pytest.mark.slow

# Two steps of Flux in bfloat16, whose last bit is 2**-8 to 2**-7 of a value.
BOUND = torch.finfo(torch.bfloat16).eps


@pytest.mark.wide
@pytest.mark.parametrize("args", [[], ["--disable-cuda-malloc", "--novram"]], ids=["defaults", "shared buffers"])
def test_a_lora_and_compile_model_give_eagers_image(start_server, args):
    server = start_server(cpu=False, args=args, env={"PYTORCH_CUDA_ALLOC_CONF": None})

    def sample(*chain, seed=0):
        return server.latent(server.run(prompts.sampling("flux", *chain, seed=seed)))

    compile_model, loras = prompts.compile_model(on_failure="stop"), [prompts.lora("flux", each) for each in (1, 0.5)]
    plain, expected = sample(), [sample(lora) for lora in loras]
    assert ("prepared for dynamic VRAM loading" in server.log()) == (not args)
    assert min(relative_error(*expected), relative_error(expected[1], plain)) > 10 * BOUND

    assert relative_error(sample(loras[0], compile_model), expected[0]) < BOUND
    compiles = server.status()["counters"]["compiles"]
    assert relative_error(sample(compile_model, loras[1]), expected[1]) < BOUND
    status = server.status()
    assert status["counters"]["graph_calls"] == 40 and not status["counters"]["eager_calls"], status["fallbacks"]
    assert status["counters"]["compiles"] == compiles
    assert torch.equal(sample(), plain) and torch.equal(sample(loras[0]), expected[0])
    if card.is_mock():
        counters = server.get("/card")
        assert counters["triton"] > 32 and counters["side_uploads"] and not counters["races"]


@pytest.mark.wide
def test_the_switch_runs_both_models_of_a_guider_under_dynamic_vram(start_server):
    server = start_server(cpu=False, env={"PYTORCH_CUDA_ALLOC_CONF": None, "KILN_AUTO": "when=now,on_failure=stop"})
    prompt = prompts.two_models([prompts.lora("flux")])
    prompt["guider"]["inputs"]["cfg"] = 0.5
    compiled, status = server.latent(server.run(prompt)), server.status()
    assert status["counters"]["graph_calls"] == 40 and not status["counters"]["eager_calls"], status["fallbacks"]
    assert "prepared for dynamic VRAM loading" in server.log() and len(status["auto"]["latest"]["gains"]) == 2
    server.post("/kiln/auto", {"on": False})
    assert relative_error(compiled, server.latent(server.run(prompt))) < BOUND
    assert server.status()["counters"]["graph_calls"] == 40
    assert not card.is_mock() or not server.get("/card")["races"]
