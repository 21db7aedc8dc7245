"""A fault at each stage of Kiln's own work leaves ComfyUI's image as it is, and the node says why."""

import pytest
import torch

import kiln
from devkit import stages
from devkit.meter import TOLERANCE, relative_error
from devkit.models import load_case, load_vae
from devkit.models.checks import compiled
from devkit.models.weights import noise

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("stage", stages.STAGES)
def test_the_image_is_the_hosts(host, stage, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "kiln")
    case = load_case("flux")
    expected = case.sample(steps=4)
    for function in stages.STAGES[stage]:
        monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / function.partition(":")[2]))
        kiln.free_cache()
        caplog.clear()
        with stages.failing(function) as raised:
            actual = case.sample(compiled(case.model, on_failure="fall back"), steps=4)
        assert raised and stages.WORDS in caplog.text, function
        assert relative_error(actual, expected) < TOLERANCE and not stages.residue(case.model.model), function
    kiln.free_cache()
    assert torch.equal(case.sample(steps=4), expected)


@pytest.mark.parametrize("function", ["runtime.run:Run.__init__", "guard.guard:Guard.__init__"])
def test_a_vae_decodes_as_usual(host, function):
    vae, latent = load_vae("kl"), noise("latent", (1, 4, 4, 4), 0)
    kiln.free_cache()
    with stages.failing(function) as raised, torch.inference_mode():
        assert torch.equal(compiled(vae, on_failure="fall back").decode(latent), vae.decode(latent))
    assert raised and not stages.residue(vae.first_stage_model)
