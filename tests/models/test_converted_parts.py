"""What other packs do to a compiled VAE, text encoder or ControlNet: test its class, copy it and convert it."""

import copy
import functools
import gc
import weakref

import pytest
import torch

from devkit.models import control_lora_file, controlnet_file, load_case, load_text_encoder, load_vae
from devkit.models.checks import assert_differs, assert_matches, compiled, counting, run_node
from devkit.models.weights import noise
from devkit.pack import seeded_image

pytestmark = pytest.mark.interpreted


@pytest.fixture
def shown(host, monkeypatch):
    """The texts that the nodes show."""
    from kiln.engine.hosts.comfy.display import Display

    texts = []
    monkeypatch.setattr(Display, "show", lambda self, text: texts.append(text))
    return texts


def assert_eager(run, expected):
    with counting() as done:
        assert torch.equal(run(), expected)
    assert done.graph_calls == done.eager_calls == 0


def built_from(kind, part, *names):
    built = object.__new__(kind)
    vars(built).update({name: vars(part)[name] for name in names or vars(part)})
    return built


@functools.cache
def pack_classes():
    """They are there before any prompt runs, as a pack's are."""
    import comfy.controlnet
    import comfy.sd

    class OwnDecode(comfy.sd.VAE):
        def decode(self, samples):
            return 2 * self.first_stage_model.decode(samples)

    class Shifted(comfy.sd.CLIP):
        def encode_from_tokens(self, tokens):
            self.load_model()
            self.cond_stage_model.reset_clip_options()
            return 1 + self.cond_stage_model.encode_token_weights(tokens)[0]

    class Masked:
        """Its methods are on the instance, and it calls the model itself: a mask, weights and a keyframe."""

        def take_over(self, base):
            self.base, self.get_control, self.cleanup = base, self.masked_control, lambda: base.cleanup()

        def masked_control(self, x, t, cond, batched_number, options):
            sampling, previous = self.model_sampling_current, self.previous_controlnet
            earlier = previous and previous.get_control(x, t, cond, batched_number, options)
            assert type(self.control_model) is comfy.cldm.cldm.ControlNet
            inputs = {"hint": self.cond_hint_original, "context": cond["c_crossattn"]}
            control = self.control_model(x=sampling.calculate_input(t, x), timesteps=sampling.timestep(t), **inputs)
            for index, output in enumerate(control["output"]):
                output *= 0.9**index * (1.0 if t[0] > 5 else 0.5)
                output[..., : output.shape[-1] // 2] = 0
            return self.control_merge(control, earlier, None)

    class MaskedNet(comfy.controlnet.ControlNet, Masked):
        def __init__(self, source):
            super().__init__(source.control_model, load_device=source.load_device)
            self.take_over(super())
            source.copy_to(self)

        def copy(self):
            return MaskedNet(self)

    class MaskedLora(comfy.controlnet.ControlLora, Masked):
        def __init__(self, source):
            super().__init__(source.control_weights)
            self.take_over(super())
            source.copy_to(self)

    return OwnDecode, Shifted, {comfy.controlnet.ControlNet: MaskedNet, comfy.controlnet.ControlLora: MaskedLora}


def decode(vae):
    with torch.inference_mode():
        return vae.decode(noise("latent", (1, 4, 8, 8), 0))


def encode(clip):
    with torch.inference_mode():
        return clip.encode_from_tokens(clip.tokenizer.tokenize_with_weights("a kiln"))


def on_its_patchers_model(vae):
    """As the host's Select VAE Device does."""
    vae = copy.copy(vae)
    vae.patcher = vae.patcher.clone()
    vae.first_stage_model = vae.patcher.model
    return vae


VAE_CHANGES = {
    "copy": copy.copy,
    "deep copy": copy.deepcopy,
    "new patcher": on_its_patchers_model,
    "all attributes": lambda vae: built_from(pack_classes()[0], vae),
    "two attributes": lambda vae: built_from(pack_classes()[0], vae, "first_stage_model", "patcher"),
}
CLIP_CHANGES = {
    "copy": copy.copy,
    "clone": lambda clip: clip.clone().clone(),
    "three attributes": lambda clip: built_from(pack_classes()[1], clip, "cond_stage_model", "patcher", "tokenizer"),
}


@pytest.mark.parametrize(
    ("load", "use", "changes"),
    [
        pytest.param(load_vae, decode, VAE_CHANGES, id="vae", marks=pytest.mark.slow),
        pytest.param(lambda: load_text_encoder("clip"), encode, CLIP_CHANGES, id="clip"),
    ],
)
def test_a_part_keeps_its_class_and_its_graphs_through_copies_and_conversions(shown, load, use, changes):
    from kiln.engine.hosts.comfy.marks import root_of

    part, _ = load(), pack_classes()
    for name, change in changes.items():
        changed = change(part)
        expected, attributes = use(changed), set(vars(root_of(changed)))
        before, after = compiled(changed), change(compiled(part))
        assert type(before) is type(after) is type(changed), name
        assert root_of(before) is root_of(changed) is before.patcher.model, name
        for fast in (before, after):
            done = assert_matches(functools.partial(use, fast), expected)
            assert f"ran {done.graph_calls} of {done.graph_calls} block calls" in shown[-1], name
        assert set(vars(root_of(changed))) == attributes, name
        assert_eager(functools.partial(use, changed), expected)


def test_a_copy_that_a_pack_changes_runs_with_its_changes(host):
    vae = load_vae()
    fast = copy.copy(compiled(vae))
    fast.process_output = vae.process_output = lambda image: image.mul_(3)
    assert_matches(lambda: decode(fast), decode(vae))


def test_a_vae_of_an_unrelated_class_is_compiled_or_the_node_says_why_not(shown):
    from kiln.engine.hosts.comfy import display, parts
    from kiln.engine.runtime.engine import Setup

    compiled_vae = functools.partial(parts.compile_vae, setup=Setup(), display=display.Display())

    class Bare:
        def decode(self, samples):
            return self.first_stage_model.decode(samples)

    class Forwarding:
        def __getattr__(self, name):
            return getattr(vae, name)

    class Remote:
        def decode(self, samples):
            return samples

    vae = load_vae()
    bare = built_from(Bare, vae, "first_stage_model")
    assert_matches(lambda: decode(compiled_vae(bare)), decode(bare))
    for other in (Forwarding(), Remote()):
        assert compiled_vae(other) is other and shown[-1].startswith(f"Left as it is: this {type(other).__name__}")
    # The bare module is the uncompiled wire's too, so it cannot carry the node's request.
    assert_eager(lambda: decode(built_from(Bare, compiled(vae), "first_stage_model")), decode(bare))
    assert shown[-1] == "No graphs have run yet."


def load_control(file=controlnet_file):
    return run_node("ControlNetLoader", control_net_name=file().name)


def masked(control):
    """Only the host's very classes are converted. Any other is left to run without the mask."""
    return pack_classes()[2].get(type(control), lambda same: same)(control)


def sample(case, *controls, convert=lambda control: control):
    chain = None
    for control in controls:
        applied = convert(control.copy()).set_cond_hint(seeded_image().movedim(-1, 1), 0.8)
        chain = applied.set_previous_controlnet(chain)
    positive, negative = ([[text, {**more, "control": chain}] for text, more in case.conditioning(n)] for n in (0, 1))
    return case.sample(positive=positive, negative=negative)


@pytest.mark.parametrize("file", [controlnet_file, pytest.param(control_lora_file, marks=pytest.mark.slow)])
def test_a_pack_that_converts_a_controlnet_by_its_exact_class_keeps_its_mask_and_the_graphs(shown, file):
    case, control = load_case("sd15"), load_control(file)
    expected = sample(case, control, convert=masked)
    assert_differs(expected, sample(case, control))
    fast = compiled(control)
    assert type(fast) is type(control)
    done = assert_matches(lambda: sample(case, fast, convert=masked), expected)
    assert f"ran {done.graph_calls} of {done.graph_calls} block calls" in shown[-1]
    if file is controlnet_file:
        # As from the pack's own loader.
        assert_matches(lambda: sample(case, compiled(masked(control))), expected)
    assert_eager(lambda: sample(case, control, convert=masked), expected)


def test_a_conversion_that_takes_only_the_model_and_its_patcher_keeps_the_graphs(host):
    def convert(control):
        built = type(control)(load_device=control.load_device)
        built.control_model, built.control_model_wrapped = control.control_model, control.control_model_wrapped.clone()
        return built

    case, control = load_case("sd15"), load_control()
    assert_matches(lambda: sample(case, compiled(control), convert=convert), sample(case, control))


def test_the_same_controlnet_without_the_node_stays_eager_in_one_chain(host):
    case, control = load_case("sd15"), load_control()
    fast, attributes = compiled(control), set(vars(control.control_model))
    alone = assert_matches(lambda: sample(case, fast), sample(case, control))
    expected = sample(case, control, control)
    for chain in ((fast, control), (control, fast)):
        assert assert_matches(functools.partial(sample, case, *chain), expected).graph_calls == alone.graph_calls
    assert set(vars(control.control_model)) == attributes


def test_a_failed_sampling_leaves_nothing_on_the_model_and_the_next_one_runs_in_graphs(host):
    case, control = load_case("sd15"), load_control()
    expected, model, applied = sample(case, control), control.control_model, compiled(control)
    with model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        sample(case, control, convert=lambda _: applied)
    assert "forward" not in vars(model)
    assert_eager(lambda: sample(case, control), expected)
    for again in (copy.copy(applied), applied):
        assert_matches(lambda: sample(case, control, convert=lambda _: again), expected)  # noqa: B023
        assert "get_control" not in vars(again)


def test_the_node_says_when_a_controlnet_has_nothing_to_compile_or_never_ran(shown):
    import comfy.controlnet

    adapter = comfy.controlnet.T2IAdapter(torch.nn.Conv2d(3, 3, 1), 3, 8, "nearest-exact")
    assert compiled(adapter) is adapter and shown[-1].startswith("Left as it is: this T2IAdapter")

    def switched_off(control):
        control.get_control = lambda *_: None
        return control

    case = load_case("sd15")
    assert_eager(lambda: sample(case, compiled(load_control()), convert=switched_off), case.sample())
    assert shown[-1].startswith("No graphs ran")


def test_a_workflow_without_kiln_gets_the_hosts_methods_back_and_a_cached_part_its_graphs(host):
    import comfy.sd

    from kiln.engine.hosts.comfy import lifecycle

    def start(class_type):
        lifecycle.prompt_starts({"1": {"class_type": class_type, "inputs": {}}}, ["1"])

    vae = load_vae()
    start("KilnCompileVAE")
    fast, expected = compiled(vae), decode(vae)
    start("VAEDecode")
    assert not hasattr(comfy.sd.VAE.decode, "__wrapped__")
    start("KilnCompileVAE")
    assert_matches(lambda: decode(fast), expected)
    start("VAEDecode")
    module = weakref.ref(vae.first_stage_model)
    vae = fast = None
    gc.collect()
    assert module() is None
