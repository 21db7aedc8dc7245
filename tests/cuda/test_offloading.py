"""Partial loads and dynamic VRAM in float32, where a LoRA that is added twice or a stale buffer cannot hide."""

import pkgutil

import pytest
import torch

import kiln
from devkit.models import on_card, with_lora
from devkit.models.checks import assert_differs, assert_matches, compiled, counting
from devkit.toys import DEVICE
from kiln.engine.errors import KilnError
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.trace.host import Cast
from kiln.engine.trace.signature import Signature

pytestmark = pytest.mark.interpreted

ARGUMENTS = {"dtype": torch.float32, "device": DEVICE, "bias_dtype": torch.float32}


@pytest.fixture(scope="module", autouse=True)
def all_in_float32():
    on_card.start_host()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        patch.setattr("comfy.model_management.lora_compute_dtype", lambda _: torch.float32)
        yield


@pytest.fixture(scope="module")
def merged(all_in_float32):
    """From a model that is wholly loaded, with the LoRA merged into its weights."""
    with on_card.loaded("flux", torch.float32, dynamic=False) as case:
        expected = case.sample(with_lora(case.model))
        assert_differs(expected, case.sample())
    return expected


@pytest.mark.parametrize("family", ["flux", "flux_fp8_scaled"])
def test_a_partial_load_stays_compiled_and_applies_its_lora_once(family, merged):
    with on_card.loaded(family, torch.float32 if family == "flux" else None, dynamic=False, share=0.5) as case:
        model = with_lora(compiled(case.model))
        # Which layers are merged and rounded again follows the room asked for, so eager has to ask for the same.
        eager = model.clone()
        eager.remove_wrappers_with_key("apply_model", "kiln")
        assert_differs(expected := case.sample(eager), case.sample())
        assert_matches(lambda: case.sample(model), expected)
        assert any(layer.weight_function for layer in on_card.layers(model))
        if family == "flux":
            assert_matches(lambda: case.sample(model), merged)


def test_the_host_is_asked_for_room_for_one_blocks_weights(monkeypatch):
    asked = []
    for share in (1, 0.5):
        with on_card.loaded("flux", torch.float32, dynamic=False, share=share) as case, monkeypatch.context() as patch:
            import comfy.model_management as management

            def watched(models, load=management.load_models_gpu, **kwargs):
                asked.append(kwargs["minimum_memory_required"])
                return load(models, **kwargs)

            patch.setattr(management, "load_models_gpu", watched)
            assert_matches(lambda: case.sample(compiled(case.model)), case.sample())
    eager_whole, kiln_whole, eager_partial, kiln_partial = asked
    assert kiln_whole == eager_whole
    assert kiln_partial - eager_partial >= management.module_size(case.model.model.diffusion_model.double_blocks[0])
    assert "memory_required" not in vars(case.model.model)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gathered_weights_never_lie_in_a_buffer_that_the_host_has_reused(dynamic, monkeypatch, races):
    # The file's own type, so that no weight is converted into new memory.
    arguments = ARGUMENTS | dict.fromkeys(("dtype", "bias_dtype"), torch.float16)
    with on_card.loaded("flux", torch.float16, dynamic=dynamic, share=0) as case, torch.inference_mode():
        import comfy.model_management as management
        import comfy.ops

        from kiln.engine.hosts.comfy import weights

        # With CUDA's own allocator each layer would get new memory.
        monkeypatch.setattr(management.args, "cuda_malloc", False)
        case.sample(steps=1)
        block = case.model.model.diffusion_model.double_blocks[0]
        layers = [layer for layer in block.modules() if isinstance(layer, torch.nn.Linear)]

        def are_right(gathered):
            torch.cuda.synchronize()
            return [torch.equal(each[0].cpu(), layer.weight) for each, layer in zip(gathered, layers, strict=True)]

        assert not all(
            are_right([comfy.ops.cast_bias_weight(layer, offloadable=True, **arguments) for layer in layers])
        )
        before = races()
        with weights.gather([Cast(layer, arguments) for layer in layers]) as gathered:
            assert all(are_right(gathered)) and races() == before


def test_dynamic_vram_stays_on_keeps_the_lora_and_needs_no_full_guard_in_later_steps(merged, monkeypatch):
    def counted_match(*args, match=Signature.match):
        by_step[-1] += 1
        return match(*args)

    kiln.free_cache()
    with on_card.loaded("flux", torch.float32, share=0.5) as case:
        model = compiled(case.model)
        assert_matches(lambda: case.sample(with_lora(model)), merged)
        assert model.is_dynamic() and 0 < on_card.resident_share(model) < 1
        assert assert_matches(lambda: case.sample(model), case.sample()).compiles == 0
        by_step, expected = [0], case.sample(with_lora(case.model), steps=6)
        monkeypatch.setattr(Signature, "match", counted_match)
        assert_matches(lambda: case.sample(with_lora(model), steps=6, callback=lambda *_: by_step.append(0)), expected)
        assert by_step[0] and by_step[4:] == [0, 0, 0] and not on_card.leftovers(model)


def test_kilns_transfers_spare_the_block_that_the_host_has_prefetched():
    with on_card.loaded("flux", torch.float32, share=0, lora=True) as case, torch.inference_mode():
        import comfy.model_prefetch as prefetch
        import comfy.ops

        from kiln.engine.hosts.comfy import weights

        case.sample(steps=1)
        first, second = (block.linear1 for block in case.model.model.diffusion_model.single_blocks)
        cast = comfy.ops.cast_bias_weight(first, offloadable=True, **ARGUMENTS)
        assert_differs((expected := cast[0].clone()).cpu(), first.weight)
        comfy.ops.uncast_bias_weight(first, *cast)
        # A layer cast twice for one graph, with other arguments.
        with weights.gather([Cast(first, ARGUMENTS), Cast(first, ARGUMENTS | {"want_requant": False})]) as gathered:
            assert all(torch.equal(weight, expected) for weight, _ in gathered)

        queue = prefetch.make_prefetch_queue([first], DEVICE, {"prefetch_dynamic_vbars": True})
        prefetch.prefetch_queue_pop(queue, DEVICE, first)
        for layer in (second, second, first, first):
            with weights.gather([Cast(layer, ARGUMENTS)]) as gathered:
                assert torch.equal(gathered[0][0], expected) == (layer is first)
        assert torch.equal(comfy.ops.cast_bias_weight(first, **ARGUMENTS)[0], expected)
        prefetch.prefetch_queue_pop(queue, DEVICE, None)


@pytest.fixture
def dynamic(monkeypatch):
    """A model with a LoRA under dynamic VRAM, and eager's latent."""
    with on_card.loaded("flux", torch.float32, share=0.5, lora=True) as case:
        monkeypatch.setattr("comfyui_version.__version__", "7.1.0")
        case.sample()
        yield case, case.sample()
        assert not on_card.leftovers(case.model)
        monkeypatch.undo()


def test_a_newer_host_runs_with_the_clean_up_that_takes_the_block(dynamic, monkeypatch):
    import comfy.model_prefetch as prefetch

    (case, expected), clean_up, calls = dynamic, prefetch.cleanup_prefetched_modules, []
    monkeypatch.setattr(
        prefetch, "cleanup_prefetched_modules", lambda module, comfy_modules: calls.append(clean_up(comfy_modules))
    )
    assert_matches(lambda: case.sample(compiled(case.model)), expected)
    assert calls and torch.equal(case.sample(), expected)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("comfy.model_prefetch.cleanup_prefetched_modules", lambda old: lambda device, module, comfy_modules: None),
        ("comfy.model_prefetch.cleanup_prefetched_modules", None),
        ("comfy.ops.uncast_bias_weight", lambda old: lambda s, bias, weight, stream: old(s, bias, weight, stream)),
    ],
)
def test_what_needs_a_changed_function_is_left_to_the_host(dynamic, monkeypatch, name, changed):
    case, expected = dynamic
    fast = compiled(case.model, on_failure="fall back")
    assert_matches(lambda: case.sample(fast), expected)
    with monkeypatch.context() as patch:
        patch.setattr(name, changed(pkgutil.resolve_name(name))) if changed else patch.delattr(name)
        with counting() as done:
            assert torch.equal(case.sample(fast), expected)
        assert not done.graph_calls and not done.traces
        assert name in DEFAULT.stats.runs[-1] and "ComfyUI 7.1.0" in DEFAULT.stats.runs[-1]
        with pytest.raises(KilnError, match=name):
            case.sample(compiled(case.model, on_failure="stop"))
        if "prefetch" in name:
            with on_card.loaded("flux", torch.float32, dynamic=False) as resident:
                assert_matches(lambda: resident.sample(compiled(resident.model)), resident.sample())
    assert_matches(lambda: case.sample(fast), expected)
