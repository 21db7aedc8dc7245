"""Which blocks run in eight bits, and what Kiln says about it."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import kiln
from devkit import int8
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.toys import Stack, counted, noise, seeded
from kiln.engine.options import Options
from kiln.engine.passes import int8 as int8_pass
from kiln.engine.report import eight_bits
from kiln.engine.runtime import execution, variants
from kiln.engine.runtime.engine import Engine, Setup
from kiln.engine.runtime.models import CALLS_PER_RUN
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached", "eight_bits_win")]


@pytest.fixture
def eight_bits_win():
    with int8.winning():
        yield


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(128), nn.Linear(128, 256), nn.Linear(256, 128)

    def forward(self, x, patch=None):
        hidden = self.up(self.norm(x)).relu()
        return x + self.down(patch(hidden) if patch else hidden)


def stack(seed=0):
    return seeded(Stack(*(FeedForward() for _ in range(3))), seed)


def plant_outliers(block):
    """One channel is huge, and the layer ignores it. So the others get hardly a step each."""
    block.norm.bias[5], block.up.weight[:, 5] = 3000, 0


def sample(model, engine=None, precision="int8", steps=2, x=None, between=lambda step: None, patch=None, **options):
    runner = Runner(Host(), model, Setup(Options(precision=precision, **options), engine=engine or Engine()))
    x, results = noise(160, 128) if x is None else x, []
    for step in range(steps):
        between(step)
        with torch.no_grad(), runner.step("160", x.device):
            results.append(model(x, patch))
    summary = runner.finish()
    assert (summary.graph_calls, summary.eager_calls) == (3 * steps, 0)
    return results, summary


def test_the_error_is_measured_against_what_a_block_adds_and_is_shown():
    model, x = stack(), noise(160, 128) * 1000
    (result, again), summary = sample(model, x=x)
    added = relative_error(result - x, model(x) - x)
    assert torch.equal(result, again) and 0.003 < added < 0.03 and relative_error(result, model(x)) < 1e-4
    assert all(added / 2 < error < 2 * added for error in summary.eight_bits.errors.values())
    assert f"int8: 3 of 3 blocks run in eight bits, with at most {max(summary.eight_bits.errors.values()):.1%}" in str(
        summary
    )


@pytest.mark.parametrize("residual", [1, 1000])
def test_a_block_with_outliers_that_rotation_cannot_tame_stays_exact(residual):
    model, x = stack(), noise(160, 128) * residual
    plant_outliers(model.blocks[1])
    (result, _), summary = sample(model, x=x)
    assert list(summary.eight_bits.errors) == ["blocks.0", "blocks.2"]
    assert "2 of 3 blocks" in str(summary) and "1: the error was over the budget of 5%" in str(summary)
    assert relative_error(result - x, model(x) - x) < 0.03


def test_exact_is_the_default_and_never_gets_a_graph_in_eight_bits():
    model, engine = stack(), Engine()
    (approximate, _), _ = sample(model, engine)
    for each in (engine, Engine()):
        (result, _), summary = sample(model, each, precision=Options().precision)
        assert torch.equal(result, model(noise(160, 128))) and "int8" not in str(summary)
    assert not torch.equal(approximate, result) and not engine.status()["int8"]


def test_a_saved_file_serves_each_precision_with_its_own_graphs(tmp_path, monkeypatch):
    def pipeline():
        pipe = type("Pipeline", (), {})()
        pipe.unet, pipe.text_encoder = stack(), stack(1)
        return pipe

    x, saving = noise(160, 128), kiln.compile_pipe(pipeline(), options={"precision": "int8"})
    with torch.no_grad():
        approximate, exact = saving.unet(x), saving.unet.forward(x)
        assert torch.equal(saving.text_encoder(x), saving.text_encoder.forward(x)) and not torch.equal(
            approximate, exact
        )
    kiln.save_pipe(saving, tmp_path / "graphs")
    for precision, expected in (("exact", exact), ("int8", approximate)):
        monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / precision))
        kiln.free_cache()
        loading = kiln.load_pipe(kiln.compile_pipe(pipeline(), options={"precision": precision}), tmp_path / "graphs")
        with counted() as rose:
            assert torch.equal(loading.unet(x), expected)
        assert (rose["graph_calls"], rose["compiles"]) == (3, 0)


def test_other_weights_compile_nothing_and_are_measured_anew():
    model, engine = stack(), Engine()
    sample(model, engine)
    before = engine.stats.counters()["compiles"]
    plant_outliers(model.blocks[2])
    assert list(sample(model, engine)[1].eight_bits.errors) == ["blocks.0", "blocks.1"]
    (result, _), summary = sample(other := stack(seed=3), engine)
    assert len(summary.eight_bits.errors) == 3 and 0 < relative_error(result, other(noise(160, 128))) < 0.03
    assert engine.stats.counters()["compiles"] == before


def test_a_restart_remembers_the_choice_and_measures_nothing(monkeypatch):
    model = stack()
    plant_outliers(model.blocks[0])
    first, _ = sample(model)
    monkeypatch.setattr(variants.Comparison, "error", lambda _: pytest.fail("it measured again"))
    second, summary = sample(model)
    assert torch.equal(first[0], second[0]) and list(summary.eight_bits.errors) == ["blocks.1", "blocks.2"]


class Scaled(FeedForward):
    def forward(self, x, offsets):
        return x + self.down(self.up(self.norm(x) + offsets).relu())


def test_the_audit_finds_outliers_at_a_later_step_and_the_choice_changes_with_the_next_image():
    model, offsets, engine = seeded(Stack(Scaled(), Scaled(), Scaled())), torch.zeros_like(noise(128)), Engine()
    for block in model.blocks:
        block.up.weight[:, 5] = 0

    def grow(step):
        offsets[5] = 3000 * bool(step)

    results, summary = sample(model, engine, steps=23, between=grow, patch=offsets)
    assert all(torch.equal(results[1], each) for each in results[2:])
    assert min(summary.eight_bits.errors.values()) > eight_bits.BUDGET and "from the next image on" in str(summary)
    results, summary = sample(model, between=grow, patch=offsets)
    assert not summary.eight_bits.errors and torch.equal(results[1], model(noise(160, 128), offsets))


def test_a_graph_that_is_wrong_within_the_budget_is_dropped_and_the_exact_one_serves(monkeypatch):
    def kernel(backend, artifact):
        loaded = load(backend, artifact)
        is_first_variant = any(name == "aten.round.default" for name, *_ in artifact.code[1]) and not spoilt
        spoilt.extend([1] * is_first_variant)
        return (lambda inputs: [each * 1.005 for each in loaded(inputs)]) if is_first_variant else loaded

    model, spoilt, kind = stack(), [], type(Engine().backend(noise(1).device))
    load = kind.load
    monkeypatch.setattr(kind, "load", kernel)
    (result, _), summary = sample(model)
    assert spoilt and torch.equal(result, model(noise(160, 128))) and "gave a wrong result" in str(summary)


def test_a_call_out_is_made_once_for_each_call():
    def patch(hidden):
        calls.append(1)
        return hidden * 0.5

    model, calls = stack(), []
    results, summary = sample(model, steps=9, patch=patch)
    assert len(calls) == summary.call_outs == 27 and len(summary.eight_bits.errors) == 3
    assert all(0 < relative_error(each, model(noise(160, 128), patch)) < 0.03 for each in results)


def test_few_tokens_keep_the_exact_graph_and_build_no_other():
    model, engine, x = stack(), Engine(), noise(100, 128)
    (result, _), summary = sample(model, engine, x=x)
    assert torch.equal(result, model(x)) and engine.stats.counters()["compiles"] == 1
    assert "no block runs in eight bits (3: too few tokens" in str(summary)


def test_a_failure_in_the_pass_keeps_the_exact_graph_unless_it_is_to_stop(monkeypatch):
    monkeypatch.setattr(int8_pass, "quantised", lambda _: 1 / 0)
    model = stack()
    (result, _), summary = sample(model)
    assert torch.equal(result, model(noise(160, 128))) and "ZeroDivisionError" in str(summary)
    with pytest.raises(kiln.KilnError, match="ZeroDivisionError.*on_failure"):
        sample(model, engine := Engine(), on_failure="stop")
    sample(model, engine, precision="exact")


def test_a_block_that_runs_out_of_memory_in_eight_bits_gets_its_exact_graph(monkeypatch):
    def launch(self, inputs, call, own=execution.Compiled.__call__):
        if call.path == "blocks.1" and call.entry.reference:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return own(self, inputs, call)

    monkeypatch.setattr(execution.Compiled, "__call__", launch)
    (result, again), summary = sample(stack())
    assert torch.equal(result, again) and "2 of 3 blocks" in str(summary) and "1: memory was too short" in str(summary)


def test_kernels_that_found_no_memory_to_be_timed_in_are_timed_in_the_next_image(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model, engine = stack(), Engine()
    with monkeypatch.context() as patch:
        patch.setattr(int8_pass, "products_in", fail)
        assert "3: its kernels could not be timed" in str(sample(model, engine)[1])
    assert len(sample(model, engine)[1].eight_bits.errors) == 3


def test_another_strength_is_measured_anew():
    class WithAdapter(Scaled):
        def forward(self, x, offsets):
            return super().forward(x, offsets * self.strength)

    model, offsets = seeded(Stack(*(WithAdapter() for _ in range(3)))), torch.zeros_like(noise(128))
    offsets[5] = 1
    for strength, blocks in ((0.5, 3), (3000.0, 0)):
        for block in model.blocks:
            block.up.weight[:, 5], block.strength = 0, strength
        assert len(sample(model, patch=offsets)[1].eight_bits.errors) == blocks


@pytest.mark.parametrize("steps", [1, *wide(7, 8)])
def test_each_step_of_an_image_is_watched_in_time(steps, monkeypatch):
    model, engine, at, met = stack(), Engine(), [], set()
    monkeypatch.setattr(variants.Variants, "watch", lambda *_: met.add(at[-1]))
    for _ in range(10):
        sample(model, engine, steps=steps, between=at.append)
    assert met == set(range(steps))


def test_a_result_that_was_not_finite_is_named_and_fits_into_json():
    record = eight_bits.EightBits({"block": math.inf})
    assert "not finite" in eight_bits.describe(json.loads(json.dumps(record.fields(), allow_nan=False)))


def test_a_compiled_module_follows_its_weights_and_has_the_figures_in_its_status():
    eager, x = stack(), noise(160, 128)
    model = kiln.compile_module(copy.deepcopy(eager), options={"precision": "int8"})
    for blocks in (3, 2):
        with counted() as rose:
            assert max(relative_error(model(x), eager(x)) for _ in range(CALLS_PER_RUN)) < 0.03
        (row,) = (row for row in kiln.status()["int8"] if row["model"] == "Stack")
        assert row["blocks"] == blocks and 0 < row["error"] < row["budget"] and not rose["eager_calls"]
        assert f"Stack, int8: {blocks} of 3 blocks" in kiln.report()
        plant_outliers(model.blocks[0]), plant_outliers(eager.blocks[0])


def test_an_unknown_precision_is_named():
    with pytest.raises(kiln.KilnError, match="no precision 'fp8'. Choose one of: exact, int8"):
        kiln.compile_module(stack(), options={"precision": "fp8"})
