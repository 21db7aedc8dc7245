"""Manual cast, partial loads and dynamic VRAM, in float32 on the pretend card. tests/cuda has the real path."""

import weakref

import pytest
import torch

import kiln
from devkit.models import load_case, with_lora
from devkit.models.card import CARD, Card
from devkit.models.checks import assert_differs, assert_matches, compiled
from kiln.engine.trace.host import Cast
from kiln.engine.trace.signature import Signature

pytestmark = pytest.mark.interpreted


@pytest.fixture
def card(host, monkeypatch):
    yield (card := Card(monkeypatch))
    card.unload()


def layers_of(model):
    return [layer for layer in model.model.diffusion_model.modules() if hasattr(layer, "comfy_cast_weights")]


def lora_result(family):
    """From a model that is wholly loaded, with the LoRA merged into its weights."""
    case = load_case(family)
    expected = case.sample(with_lora(case.model))
    assert_differs(expected, case.sample())
    return expected


def test_manual_cast_stays_on_and_a_block_holds_its_weights_only_for_its_call(host, monkeypatch):
    import comfy.ops

    case = load_case("flux", dtype=torch.float16)
    assert case.model.model.manual_cast_dtype == torch.float32
    plain, expected = case.sample(), case.sample(with_lora(case.model))
    assert_differs(expected, plain)
    cast, handed_out, alive = comfy.ops.cast_bias_weight, [], []

    def watched(*args, **kwargs):
        result = cast(*args, **kwargs)
        handed_out.append(weakref.ref(result[0]))
        return result

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", watched)
    network = case.model.model.diffusion_model
    for block in (*network.double_blocks, *network.single_blocks):
        block.register_forward_hook(lambda *_: alive.extend(ref for ref in handed_out if ref() is not None))
    model = compiled(case.model)
    assert_matches(lambda: case.sample(model), plain)
    assert assert_matches(lambda: case.sample(with_lora(model)), expected).compiles == 0
    assert handed_out and not alive
    assert network.single_blocks[0].linear1.weight.dtype == torch.float16


@pytest.mark.parametrize("family", ["flux", "flux_fp8_scaled"])
def test_a_partial_load_stays_compiled_and_applies_its_lora_once(card, family, monkeypatch):
    # One block is a third of this model, so the room that Kiln asks for would leave none for any layer to stay.
    monkeypatch.setattr("kiln.engine.hosts.comfy.block_room.needed", lambda *_: 0)
    case = load_case(family)
    loaded = card.load(case.model, dynamic=False)
    plain = case.sample(loaded)
    loaded.model.memory_usage_factor = 0
    card.fit(loaded.model_size() * 0.95)
    model = with_lora(compiled(loaded))
    # Which layers are merged and rounded again follows the room asked for, so eager has to ask for the same.
    eager = model.clone()
    eager.remove_wrappers_with_key("apply_model", "kiln")
    expected = case.sample(eager)
    assert_differs(expected, plain)
    card.unload()

    assert_matches(lambda: case.sample(model), expected)
    streamed = [bool(layer.weight_function) for layer in layers_of(model) if hasattr(layer, "in_features")]
    assert any(streamed)
    if family == "flux":
        assert not all(streamed)
        assert_matches(lambda: case.sample(model), lora_result(family))


def test_the_host_is_asked_for_room_for_one_blocks_weights(card, monkeypatch):
    import comfy.model_management as management

    case = load_case("flux")
    loaded = card.load(case.model, dynamic=False)
    load, asked = management.load_models_gpu, []

    def watched(models, **kwargs):
        asked.append(kwargs["minimum_memory_required"])
        return load(models, **kwargs)

    monkeypatch.setattr(management, "load_models_gpu", watched)
    for room in (10, 0.9):
        card.fit(loaded.model_size() * room)
        assert_matches(lambda: case.sample(compiled(loaded)), case.sample(loaded))
    eager_whole, kiln_whole, eager_partial, kiln_partial = asked
    assert kiln_whole == eager_whole
    assert kiln_partial - eager_partial >= management.module_size(loaded.model.diffusion_model.double_blocks[0])
    assert "memory_required" not in vars(loaded.model)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gathered_weights_never_lie_in_a_buffer_that_the_host_has_reused(card, dynamic):
    import comfy.ops

    from kiln.engine.hosts.comfy import weights

    network = torch.nn.Sequential(*(comfy.ops.manual_cast.Linear(128, 128) for _ in range(6)))
    for number, layer in enumerate(network):
        layer.requires_grad_(False).weight.fill_(number)
    if dynamic:
        patcher = card.load(type("Loaded", (), {"model": network}), dynamic=True)
        patcher.load(CARD)
    arguments = {"dtype": torch.float32, "device": CARD, "bias_dtype": torch.float32}

    one_by_one = [comfy.ops.cast_bias_weight(layer, offloadable=True, **arguments) for layer in network]
    assert [weight.mean() for weight, *_ in one_by_one] == [4, 5, 4, 5, 4, 5]
    with weights.gather([Cast(layer, arguments) for layer in network]) as gathered:
        assert [weight.mean() for weight, _ in gathered] == [0, 1, 2, 3, 4, 5]


def test_dynamic_vram_stays_on_and_keeps_the_lora(card):
    card.room = 0.5
    case = load_case("flux")
    loaded = card.load(case.model, dynamic=True)
    model = compiled(loaded)
    assert_matches(lambda: case.sample(with_lora(model)), lora_result("flux"))
    assert model.is_dynamic() and card.faults
    assert assert_matches(lambda: case.sample(model), case.sample(loaded)).compiles == 0
    assert not any(card.pins.values())
    assert not any(hasattr(layer, "_prefetch") for layer in layers_of(model))


def test_dynamic_vram_needs_no_full_guard_in_later_steps(card, monkeypatch):
    kiln.free_cache()
    card.room = 0.5
    case = load_case("flux")
    expected = case.sample(with_lora(case.model), steps=6)
    model = with_lora(compiled(card.load(load_case("flux").model, dynamic=True)))
    by_step, match = [0], Signature.match

    def counted_match(*args):
        by_step[-1] += 1
        return match(*args)

    monkeypatch.setattr(Signature, "match", counted_match)
    assert_matches(lambda: case.sample(model, steps=6, callback=lambda *_: by_step.append(0)), expected)
    assert card.faults and by_step[0] and by_step[4:] == [0, 0, 0]
    assert not any(card.pins.values())


def test_kilns_transfers_spare_the_block_that_the_host_has_prefetched(card, monkeypatch):
    import comfy.ops

    from kiln.engine.hosts.comfy import weights

    prefetch = pytest.importorskip("comfy.model_prefetch")
    monkeypatch.setattr(prefetch, "PREFETCH_QUEUES", [])
    case = load_case("flux")
    model = with_lora(card.load(case.model, dynamic=True))
    first, second = (block.linear1 for block in model.model.diffusion_model.single_blocks)
    arguments = {"dtype": torch.float32, "device": CARD, "bias_dtype": torch.float32}
    with torch.inference_mode():
        model.load(CARD)
        expected = comfy.ops.cast_bias_weight(first, **arguments)[0].clone()
        assert_differs(expected, first.weight)
        # A layer cast twice for one graph, with other arguments.
        with weights.gather([Cast(first, arguments), Cast(first, arguments | {"want_requant": False})]) as gathered:
            assert all(torch.equal(weight, expected) for weight, _ in gathered)

        queue = prefetch.make_prefetch_queue([first], CARD, {"prefetch_dynamic_vbars": True})
        prefetch.prefetch_queue_pop(queue, CARD, first)
        for layer in (second, second, first, first):
            with weights.gather([Cast(layer, arguments)]) as gathered:
                assert torch.equal(gathered[0][0], expected) == (layer is first)
        assert torch.equal(comfy.ops.cast_bias_weight(first, **arguments)[0], expected)
        prefetch.prefetch_queue_pop(queue, CARD, None)
