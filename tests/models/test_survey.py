"""A sample of `python dev.py families`."""

import pytest

from devkit.matrix import wide
from devkit.meter import TOLERANCE
from devkit.survey import catalogue, command
from devkit.survey.measure import measure

pytestmark = pytest.mark.interpreted


def measured(name, sizes=1):
    result = measure(catalogue.build(catalogue.rows()[name]), sizes)
    assert result.error < TOLERANCE and result.share >= command.TARGET, result
    return result


def test_each_of_the_hosts_models_has_a_recipe_or_a_reason(host):
    import comfy.supported_models

    rows = catalogue.rows()
    assert [each.__name__ for each in comfy.supported_models.models if rows[each.__name__] == catalogue.NO_RECIPE] == []
    assert catalogue.RECIPES.keys() <= rows.keys()


@pytest.mark.parametrize("name", ["MiniMaxH3", "LTXAV", *wide("ACEStep15", "Anima")])
def test_a_model_runs_in_graphs_that_are_all_known_ahead(host, name):
    result = measured(name)
    assert (result.reasons, result.call_outs, result.stops) == ({}, 0, [])


def test_seedvr2_runs_in_graphs_once_its_first_blocks_have_filled_its_cache(host):
    blocks = {path.split(".")[1] for path in measured("SeedVR2").reasons if path.startswith("blocks.")}
    assert blocks == {"0", "1"}


@pytest.mark.parametrize("name", ["ltx", pytest.param("seedvr2", marks=pytest.mark.wide)])
def test_a_vae_that_keeps_its_last_frames_runs_in_graphs(host, name):
    assert measured(f"vae:{name}").reasons == {}


def test_the_command_has_a_row_for_what_it_cannot_measure(host, monkeypatch, capsys):
    monkeypatch.delitem(catalogue.RECIPES, "Lens")
    monkeypatch.setitem(catalogue.RECIPES, "Krea2", catalogue.RECIPES["Krea2"].but(heads=0))
    assert not command.survey(["lens", "Krea2", "Flux?chnell"])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[2:5])
    assert rows["Lens"] == "no recipe" and rows["Krea2"].startswith("does not build")
    assert rows["FluxSchnell"].endswith("as Flux")
    with pytest.raises(SystemExit, match="Nothing is called flax"):
        command.survey(["flax"])
