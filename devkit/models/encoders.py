"""Seeded VAEs and text encoders."""

from pathlib import Path
from typing import Any

import torch

from ..host import import_host
from .weights import Weights, cached_file, seeded_weights

_KL = dict(
    double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=128, ch_mult=[1, 2, 4, 4],
    num_res_blocks=2, attn_resolutions=[],
)  # fmt: skip

# Name -> base width and latent channels. The host detects a narrow KL decoder, but the encoder is always full size.
VAES = {"kl": (32, 4), "kl_full": (128, 4), "kl16": (32, 16), "wan": (16, 16), "wan_full": (96, 16)}

# Name -> the host's name for the encoder, and what to override in its config.
TEXT_ENCODERS: dict[str, tuple[str, dict[str, int]]] = {
    "clip": ("clip_l", dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=3)),
    "t5": ("t5xxl", dict(d_model=64, d_ff=128, d_kv=32, num_heads=2, num_layers=3)),  # the first block differs
    "llm": (
        "qwen3_4b",
        dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=3),
    ),
}


def vae_weights(name: str, seed: int) -> Weights:
    width, channels = VAES[name]
    if name.startswith("wan"):
        from comfy.ldm.wan.vae import WanVAE

        return seeded_weights(WanVAE(dim=width, z_dim=channels, temperal_downsample=[False, True, True]), seed)
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = _KL | {"z_channels": channels}
    encoder = seeded_weights(AutoencoderKL(ddconfig=config, embed_dim=channels), seed)
    decoder = seeded_weights(AutoencoderKL(ddconfig=config | {"ch": width}, embed_dim=channels), seed)
    weights = {key: tensor for key, tensor in encoder.items() if not key.startswith("decoder.")}
    return weights | {key: tensor for key, tensor in decoder.items() if key.startswith("decoder.")}


def vae_file(name: str = "kl", seed: int = 0) -> Path:
    """A file for VAELoader."""
    return cached_file("vae", f"{name}-{seed}", VAES[name], lambda: vae_weights(name, seed))


def load_vae(name: str = "kl", seed: int = 0) -> Any:
    import_host()
    import comfy.sd
    import comfy.utils

    return comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(vae_file(name, seed))))


def clip_l_weights(seed: int) -> Weights:
    from comfy.sd1_clip import SDClipModel

    return seeded_weights(SDClipModel(dtype=torch.float16).transformer, seed)


def clip_l_file(seed: int = 0) -> Path:
    """Full-size CLIP-L, for CLIPLoader. The host takes no smaller one from a file."""
    return cached_file("text_encoders", f"clip_l-{seed}", None, lambda: clip_l_weights(seed))


def load_text_encoder(name: str, seed: int = 0) -> Any:
    """The host's CLIP object with a real tokenizer, around a tiny "clip", "t5" or "llm", or the full "clip_l"."""
    import_host()
    import comfy.sd
    from comfy import sd1_clip
    from comfy.supported_models_base import ClipTarget
    from comfy.text_encoders import genmo, z_image

    if name == "clip_l":
        return comfy.sd.load_clip([str(clip_l_file(seed))])
    host_name, config = TEXT_ENCODERS[name]
    target = {
        "clip": ClipTarget(sd1_clip.SD1Tokenizer, sd1_clip.SD1ClipModel),
        "t5": ClipTarget(genmo.MochiT5Tokenizer, genmo.MochiT5XXL),
        "llm": ClipTarget(z_image.ZImageTokenizer, z_image.ZImageTEModel),
    }[name]
    clip = comfy.sd.CLIP(target, model_options={f"{host_name}_model_config": config})
    clip.cond_stage_model.load_state_dict(seeded_weights(clip.cond_stage_model, seed))
    return clip
