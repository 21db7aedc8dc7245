"""Real diffusers pipelines with seeded weights. They need no download and no ComfyUI.

`build(name)` is tiny, with blocks of the same shapes in all pipelines of a kind, so that tests share graphs. With
`full=True` the models have their published sizes, except that Flux and Wan keep `depth` blocks and a small T5.
"""

import math
import string
import zlib
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from PIL import Image

NAMES = ("sd15", "inpaint", "pix2pix", "sdxl", "sdxl_controlnet_inpaint", "svd", "flux", "wan")

_WIDTH = 32
_CROSS_DOWN, _CROSS_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def _generator(*names: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(names).encode()))


def _seeded(make: Callable[[], Any], seed: int) -> Any:
    """Keeps activations near unit scale. No weight is zero, or whole branches would vanish from a result."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = make()
    weights = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        values, leaf = torch.randn(parameter.shape, generator=_generator(name, seed)), name.rpartition(".")[2]
        if leaf == "gamma" or (values.dim() == 1 and leaf == "weight"):
            weights[name] = values.mul_(0.1).add_(1)
        else:
            weights[name] = values.mul_(0.1) if values.dim() < 2 else values.div_(math.sqrt(values[0].numel()))
    model.load_state_dict(weights, strict=False, assign=True)
    return model.eval()


def _tokenizer(full: bool) -> Any:
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocab = {token: index for index, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77 if full else 16)


def _clip_sizes(full: bool, width: int, layers: int, heads: int, projection: int) -> dict[str, int]:
    if not full:
        width, layers, heads, projection = _WIDTH, 2, 2, _WIDTH
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "projection_dim": projection,
    }


def _clip(full: bool, seed: int, big: bool = False) -> Any:
    sizes = _clip_sizes(full, *((1280, 32, 20, 1280) if big else (768, 12, 12, 768)))
    config = transformers.CLIPTextConfig(vocab_size=54, bos_token_id=52, eos_token_id=53, pad_token_id=53, **sizes)
    kind = transformers.CLIPTextModelWithProjection if big else transformers.CLIPTextModel
    return _seeded(lambda: kind(config), seed + big)


def image_encoder(full: bool = False, seed: int = 0) -> dict[str, Any]:
    sizes = _clip_sizes(full, 1280, 32, 16, 1024)
    config = transformers.CLIPVisionConfig(image_size=224, patch_size=14 if full else 56, **sizes)
    return {
        "image_encoder": _seeded(lambda: transformers.CLIPVisionModelWithProjection(config), seed),
        "feature_extractor": transformers.CLIPImageProcessor(),
    }


def _t5(kind: Any, config: Any, width: int, seed: int) -> Any:
    sizes = config(vocab_size=54, d_model=width, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
    return _seeded(lambda: kind(sizes), seed)


def _vae_sizes(full: bool) -> dict[str, Any]:
    channels = (128, 256, 512, 512) if full else (_WIDTH, _WIDTH)
    down = ("DownEncoderBlock2D",) * len(channels)
    return {"block_out_channels": channels, "down_block_types": down, "layers_per_block": 2 if full else 1}


def _vae(full: bool, seed: int, **config: Any) -> Any:
    sizes = _vae_sizes(full)
    up = ("UpDecoderBlock2D",) * len(sizes["block_out_channels"])
    return _seeded(lambda: diffusers.AutoencoderKL(up_block_types=up, **sizes, **config), seed)


def unet(xl: bool = False, full: bool = False, seed: int = 0, in_channels: int = 4) -> Any:
    config: dict[str, Any] = {"cross_attention_dim": 768}
    if xl:
        config = {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", _CROSS_DOWN, _CROSS_DOWN),
            "up_block_types": (_CROSS_UP, _CROSS_UP, "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
        }
    if not full:
        config = {
            "block_out_channels": (_WIDTH,),
            "down_block_types": (_CROSS_DOWN,),
            "up_block_types": (_CROSS_UP,),
            "layers_per_block": 1,
            "attention_head_dim": 2,
            "cross_attention_dim": _WIDTH * (1 + xl),
        }
    if xl:
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256 if full else 8,
            "projection_class_embeddings_input_dim": 2816 if full else 6 * 8 + _WIDTH,
        }
    return _seeded(lambda: diffusers.UNet2DConditionModel(sample_size=64, in_channels=in_channels, **config), seed)


def controlnet(model: Any, full: bool = False, seed: int = 0) -> Any:
    channels = (16, 32, 96, 256) if full else (8, 8)
    make = diffusers.ControlNetModel.from_unet
    return _seeded(
        lambda: make(model, conditioning_embedding_out_channels=channels, load_weights_from_unet=False), seed + 7
    )


def _stable_diffusion(name: str, full: bool, seed: int) -> Any:
    xl = name.startswith("sdxl")
    components = {
        "vae": _vae(full, seed),
        "text_encoder": _clip(full, seed),
        "tokenizer": _tokenizer(full),
        "unet": unet(xl, full, seed, {"inpaint": 9, "pix2pix": 8}.get(name, 4)),
        "scheduler": diffusers.EulerDiscreteScheduler(**_BETAS, timestep_spacing="trailing"),
    }
    if xl:
        components |= {"text_encoder_2": _clip(full, seed, big=True), "tokenizer_2": _tokenizer(full)}
        components["add_watermarker"] = False
    else:
        components |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if "controlnet" in name:
        components["controlnet"] = controlnet(components["unet"], full, seed)
    kind = {"inpaint": "Inpaint", "pix2pix": "InstructPix2Pix", "sdxl": "XL", "sd15": ""}.get(
        name, "XLControlNetInpaint"
    )
    return getattr(diffusers, f"StableDiffusion{kind}Pipeline")(**components)


def _svd(full: bool, seed: int) -> Any:
    tiny = {
        "block_out_channels": (_WIDTH,),
        "down_block_types": ("CrossAttnDownBlockSpatioTemporal",),
        "up_block_types": ("CrossAttnUpBlockSpatioTemporal",),
        "layers_per_block": 1,
        "num_attention_heads": 2,
        "cross_attention_dim": _WIDTH,
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 24,
    }
    schedule = {"prediction_type": "v_prediction", "timestep_type": "continuous", "use_karras_sigmas": True}
    return diffusers.StableVideoDiffusionPipeline(
        vae=_seeded(lambda: diffusers.AutoencoderKLTemporalDecoder(**_vae_sizes(full)), seed),
        unet=_seeded(lambda: diffusers.UNetSpatioTemporalConditionModel(**({} if full else tiny)), seed),
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS, **schedule, sigma_min=0.002, sigma_max=700.0),
        **image_encoder(full, seed),
    )


def _flux(full: bool, seed: int, depth: int) -> Any:
    tiny = {
        "in_channels": 16,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": _WIDTH,
        "pooled_projection_dim": _WIDTH,
        "axes_dims_rope": (4, 6, 6),
    }
    config = {"num_layers": depth, "num_single_layers": 2 * depth, **({} if full else tiny)}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(full, seed, latent_channels=16 if full else 4, shift_factor=0.1159, scaling_factor=0.3611),
        text_encoder=_clip(full, seed),
        tokenizer=_tokenizer(full),
        text_encoder_2=_t5(transformers.T5EncoderModel, transformers.T5Config, 4096 if full else _WIDTH, seed),
        tokenizer_2=_tokenizer(full),
        transformer=_seeded(lambda: diffusers.FluxTransformer2DModel(**config), seed),
    )


def _wan(full: bool, seed: int, depth: int) -> Any:
    config = {"num_attention_heads": 12, "ffn_dim": 8960}
    if not full:
        config = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": _WIDTH, "ffn_dim": 64}
    vae = {} if full else {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(full),
        text_encoder=_t5(transformers.UMT5EncoderModel, transformers.UMT5Config, 4096 if full else _WIDTH, seed),
        transformer=_seeded(lambda: diffusers.WanTransformer3DModel(num_layers=depth, **config), seed),
        vae=_seeded(lambda: diffusers.AutoencoderKLWan(**vae), seed),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def build(name: str, *, full: bool = False, seed: int = 0, depth: int = 2) -> Any:
    """One of `NAMES`, in fp32 on the CPU. Another `seed` gives another checkpoint of the same architecture."""
    if name not in NAMES:
        raise ValueError(f"no pipeline {name!r}; choose one of {', '.join(NAMES)}")
    if name in ("flux", "wan"):
        pipe = (_flux if name == "flux" else _wan)(full, seed, depth)
    else:
        pipe = _svd(full, seed) if name == "svd" else _stable_diffusion(name, full, seed)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=_generator("picture", seed))
    return Image.fromarray(pixels.numpy())


def generate(pipe: Any, width: int = 32, height: int = 32, steps: int = 2, seed: int = 0, **more: Any) -> torch.Tensor:
    """Runs any of these pipelines on seeded inputs. `more` goes to its call."""
    kind, image = type(pipe).__name__, picture(width, height, seed)
    call: dict[str, Any] = {"prompt": "a kiln", "width": width, "height": height}
    if "Inpaint" in kind:
        call |= {"image": image, "mask_image": picture(width, height, seed + 1).convert("L"), "strength": 1.0}
    if "ControlNet" in kind:
        nets = getattr(pipe.controlnet, "nets", None)
        call["control_image"] = [image] * len(nets) if nets else image
    if "Pix2Pix" in kind:
        call = {"prompt": "a kiln", "image": image}
    if "StableVideo" in kind:
        call = {"image": image, "width": width, "height": height, "num_frames": 2}
    if "Flux" in kind or "Wan" in kind:
        call["max_sequence_length"] = pipe.tokenizer.model_max_length
    if "Wan" in kind:
        call["num_frames"] = 5
    call |= {"num_inference_steps": steps, "generator": _generator("noise", seed), "output_type": "pt"}
    return pipe(**call | more)[0]


def lora(model: Any, prefix: str, seed: int = 0, rank: int = 4) -> dict[str, torch.Tensor]:
    """For `load_lora_weights`, on the attention layers of `model`, which the pipeline calls `prefix`."""
    weights = {}
    for name, layer in model.named_modules():
        if name.endswith(("to_q", "to_v", "q_proj", "v_proj")):
            for half, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
                values = torch.randn(shape, generator=_generator(name, half, seed))
                weights[f"{prefix}.{name}.lora_{half}.weight"] = values / math.sqrt(shape[1])
    return weights
