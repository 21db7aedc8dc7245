"""A new prompt, reference image or embedding compiles nothing, once a second one has shown what varies."""

from itertools import product

import pytest
import torch

from devkit.matrix import only
from devkit.models import load_case
from devkit.models.checks import assert_differs, assert_matches, compiled, run_node
from devkit.models.weights import noise
from devkit.survey import catalogue, recipe

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("host", "nothing_cached")]
LENGTHS = (11, 37, 5, 16, 23, 32, 64, 77, 2, 129)
EVERY = list(product(("MiniMaxH3", "QwenImage", "LTXAV", "ZImage"), ("interpreter", "inductor")))
IN_CI = [(name, "interpreter") for name in ("MiniMaxH3", "QwenImage", "ZImage")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), only(IN_CI, EVERY))
def test_ten_prompts_of_different_lengths(name, backend, monkeypatch):
    monkeypatch.setenv("KILN_BACKEND", backend)
    plain, run = catalogue.build(catalogue.rows()[name])
    model, compiles = compiled(plain, sizes="auto"), []
    with torch.inference_mode():
        for length in LENGTHS:
            monkeypatch.setattr(recipe, "TOKENS", [length])
            compiles.append(assert_matches(lambda: run(model, 0), run(plain, 0)).compiles)
    assert compiles[0] and not any(compiles[2:]), compiles


@pytest.mark.wide
def test_reference_images_of_different_sizes_with_the_hosts_kv_cache():
    case = load_case("flux2")
    cached = run_node("FluxKVCache", model=case.model)
    model, compiles = compiled(cached, sizes="auto"), []
    for sides in ((6, 10), (12, 10), (4, 18)):
        prompt = case.conditioning()
        prompt[0][1]["reference_latents"] = [noise("reference", (1, 128, *sides), 0)]
        assert_differs(expected := case.sample(cached, positive=prompt), case.sample(cached))
        compiles.append(assert_matches(lambda prompt=prompt: case.sample(model, positive=prompt), expected).compiles)
    assert compiles[0] and not any(compiles[2:]), compiles
