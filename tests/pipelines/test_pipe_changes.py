"""What people do to a pipeline after compiling it. Each change goes to a compiled pipeline and to an eager twin."""

import accelerate
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor

import kiln
from devkit import pipelines
from devkit.meter import TOLERANCE, assert_same, counting, relative_error, warnings_in
from devkit.pipelines import generate
from devkit.toys import Residual, Stack, counted, noise, seeded

pytestmark = pytest.mark.interpreted


@pytest.fixture
def twins():
    pair = kiln.compile_pipe(pipelines.build("sd15")), pipelines.build("sd15")
    assert_same(*pair)
    return pair


def change(twins, action, whole=True, **call):
    """The change must show in the eager image, or agreeing with it would prove nothing."""
    before = generate(twins[1], **{name: value for name, value in call.items() if name.startswith("ip_")})
    for pipe in twins:
        action(pipe)
    assert relative_error(generate(twins[1], **call), before) > 10 * TOLERANCE
    return assert_same(*twins, whole, **call)


def load_lora(name, seed):
    weights = pipelines.lora(pipelines.unet(), "unet", seed)
    return lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name=name)


def test_loras_take_effect_and_strengths_compile_nothing(twins):
    change(twins, load_lora("a", 0))
    for strength in (0.2, 0.5, 0.9, 0.0, 1.0):
        rose = change(twins, lambda pipe, strength=strength: pipe.set_adapters(["a"], [strength]))
        assert rose["traces"] == rose["compiles"] == 0
    assert change(twins, lambda pipe: None, cross_attention_kwargs={"scale": 0.3})["compiles"] == 0
    rose = change(twins, lambda pipe: (load_lora("b", 1)(pipe), pipe.set_adapters(["b"], [0.7])))
    assert rose["traces"] == rose["compiles"] == 0
    change(twins, lambda pipe: pipe.set_adapters(["a", "b"], [0.5, 0.5]))
    assert change(twins, lambda pipe: pipe.set_adapters(["a", "b"], [0.9, 0.1]))["compiles"] == 0
    rose = change(twins, lambda pipe: (load_lora("c", 2)(pipe), pipe.set_adapters(["c", "a"], [0.9, 0.3])))
    assert rose["traces"] == rose["compiles"] == 0
    assert change(twins, lambda pipe: pipe.fuse_lora(lora_scale=0.4))["compiles"] == 0
    assert change(twins, lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()))["compiles"] == 0


@pytest.mark.interpreted
@pytest.mark.parametrize("looks", [False, True])
def test_a_new_name_is_traced_only_if_other_code_looks_at_it(looks):
    from peft import LoraConfig, inject_adapter_in_model

    class Styled(Residual):
        def forward(self, x):
            return super().forward(x) * (3 if looks and self.layer.active_adapters[0].endswith("loud") else 1)

    model, x, traces = seeded(Stack(Styled(), Styled())), noise(4, 64), []
    fast = kiln.compile_module(model)
    for name in ("quiet", "loud", "0", "default"):
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["layer"], init_lora_weights=False), model, name)
        for block in model.blocks:
            block.layer.set_adapter(name)
        model.eval().requires_grad_(False)
        with counted() as rose:
            assert relative_error(fast(x), model.forward(x)) < 1e-5
        assert rose["graph_calls"] == 2
        traces.append(bool(rose["traces"]))
    assert traces == [True, looks, looks, looks]


def test_a_name_that_the_call_gives_is_not_exchanged_for_the_active_one():
    from peft import LoraConfig, inject_adapter_in_model

    class Choosing(Residual):
        def forward(self, x, names):
            return self.layer(x, adapter_names=names)

    model, x = seeded(Stack(Choosing(), Choosing())), noise(1, 4, 64)
    fast = kiln.compile_module(model)
    for adapters in ({"a": 2}, {"a": 4, "b": 2}):
        for name, rank in adapters.items():
            inject_adapter_in_model(LoraConfig(r=rank, target_modules=["layer"], init_lora_weights=False), model, name)
        for block in model.blocks:
            block.layer.set_adapter(name)
        model.eval().requires_grad_(False)
        with counted() as rose:
            assert relative_error(fast(x, ["a"]), model.forward(x, ["a"])) < 1e-5
        assert rose["graph_calls"] == 2


def test_a_lora_can_be_hot_swapped(twins):
    for pipe in twins:
        pipe.enable_lora_hotswap(target_rank=4)
    change(twins, load_lora("a", 0))
    other = pipelines.lora(pipelines.unet(), "unet", 1)
    assert change(twins, lambda pipe: pipe.load_lora_weights(dict(other), "a", hotswap=True))["compiles"] == 0


class Halved(AttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def test_an_attention_processor_takes_effect(twins):
    change(twins, lambda pipe: pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn1.set_processor(Halved()))


def test_an_ip_adapter_takes_effect_at_each_scale_and_none_compiles(twins):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    projection = {"proj.weight": noise(128, 32), "proj.bias": noise(128)}
    projection |= {"norm.weight": 1 + noise(32), "norm.bias": noise(32)}
    layers = range(1, len(twins[1].unet.attn_processors), 2)
    adapter = {f"{index}.to_{name}_ip.weight": noise(32, 32) for index in layers for name in "kv"}
    call, plain = {"ip_adapter_image_embeds": [noise(2, 1, 32)]}, generate(twins[1])
    for pipe in twins:
        pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": adapter}, "", "", image_encoder_folder=None)
    assert relative_error(generate(twins[1], **call), plain) > 10 * TOLERANCE
    assert_same(*twins, **call)
    for scale in (0.5, 0.25, 2, 0.7, 1, np.float64(0.3), [0.9], {"down": 0.2, "mid": 0.5, "up": 1}):
        rose = change(twins, lambda pipe, scale=scale: pipe.set_ip_adapter_scale(scale), **call)
        assert rose["compiles"] == rose["disk_loads"] == 0, scale


def test_to_takes_effect(twins):
    tokens = torch.arange(16)[None]
    for pipe in twins:
        pipe.to(torch.float64)
    with torch.no_grad(), counting() as rose:
        actual, expected = (pipe.text_encoder(tokens)[0] for pipe in twins)
    assert actual.dtype == torch.float64 and relative_error(actual, expected) < 1e-9
    assert rose["graph_calls"] > 0 == rose["eager_calls"]
    for pipe in twins:
        pipe.to(torch.float32)
    assert assert_same(*twins)["compiles"] == 0


def test_model_offload_keeps_its_hooks_and_the_graphs(twins):
    pipe, moves = twins[0], []
    pipe.enable_model_cpu_offload(device="cpu")
    hook = pipe.unet._hf_hook
    hook.pre_forward = lambda *args, real=hook.pre_forward, **kwargs: moves.append(1) or real(*args, **kwargs)
    assert assert_same(*twins)["compiles"] == 0
    assert len(moves) == 2
    assert_same(*twins)
    pipe.remove_all_hooks()
    assert_same(*twins)


def test_layers_offloaded_one_by_one_are_served(twins, caplog):
    # What `enable_sequential_cpu_offload` does to each part. That method itself needs an accelerator.
    accelerate.cpu_offload(twins[0].unet, torch.device("cpu"))
    for _ in range(2):
        assert_same(*twins)
    assert twins[0].unet.conv_in.weight.is_meta
    assert not warnings_in(caplog)


def test_group_offload_takes_effect(twins):
    twins[0].unet.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    assert_same(*twins)


def test_a_swapped_unet_is_taken_on_and_compiles_nothing(twins):
    calls = assert_same(*twins)["graph_calls"]
    rose = change(twins, lambda pipe: setattr(pipe, "unet", pipelines.unet(seed=1)))
    assert (rose["graph_calls"], rose["compiles"]) == (calls, 0)


def test_compiling_twice_is_harmless_and_undoing_leaves_no_residue(twins):
    pipe, eager = twins
    calls = assert_same(*twins)["graph_calls"]
    rose = assert_same(kiln.compile_pipe(pipe), eager)
    assert (rose["graph_calls"], rose["traces"]) == (calls, 0)
    assert kiln.uncompile_pipe(pipe) is pipe
    with counting() as rose:
        assert torch.equal(generate(pipe), generate(eager))
    assert rose["graph_calls"] == rose["eager_calls"] == 0
    for name in ("unet", "vae", "text_encoder"):
        ours, theirs = ([set(vars(module)) for module in getattr(each, name).modules()] for each in twins)
        assert ours == theirs


def test_with_gradients_the_module_runs_eagerly(twins):
    with counting() as rose:
        for pipe in twins:
            pipe.unet(torch.ones(2, 4, 16, 16), 1, torch.ones(2, 16, 32)).sample.sum().backward()
    assert rose["graph_calls"] == rose["traces"] == 0
    assert torch.equal(*(pipe.unet.conv_in.weight.grad for pipe in twins))


def test_a_model_that_is_called_by_another_method(twins):
    vae = kiln.compile_module(pipelines.build("sd15").vae)
    latents = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), counting() as rose:
        assert relative_error(vae.decode(latents).sample, twins[1].vae.decode(latents).sample) < TOLERANCE
    assert rose["graph_calls"] > 0 == rose["eager_calls"]
    with torch.no_grad(), counting() as rose:
        kiln.uncompile_module(vae).decode(latents)
    assert rose["graph_calls"] == 0


def test_a_text_encoder_still_gives_the_outputs_that_it_records_with_hooks(twins):
    def encode(**wanted):
        with torch.no_grad(), counting() as rose:
            return *(pipe.text_encoder(torch.arange(16)[None], **wanted) for pipe in twins), rose

    for pipe in twins:
        pipe.text_encoder.set_attn_implementation("eager")
    for kind in ("hidden_states", "attentions", "hidden_states"):
        actual, expected, rose = encode(**{f"output_{kind}": True})
        assert relative_error(torch.stack(actual[kind]), torch.stack(expected[kind])) < TOLERANCE
        assert rose["graph_calls"] and not rose["eager_calls"] and bool(rose["call_outs"]) == (kind == "attentions")


def test_further_embeddings_compile_nothing(twins):
    compiles = []
    for number in range(3):
        vector = noise(twins[0].text_encoder.config.hidden_size, seed=number)
        for pipe in twins:
            pipe.load_textual_inversion({f"<{number}>": vector})
        compiles.append(assert_same(*twins, prompt=f"<{number}>")["compiles"])
    assert not any(compiles[1:]), compiles
