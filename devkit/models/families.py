"""Recipes for diffusion models.

The small ones have as few distinct blocks as the host's detection allows, because each costs a compile, and at least
two of each repeated transformer block. Names that end in `_full` are for benchmarks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from .weights import noise

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    host_class: str  # in comfy.supported_models
    config: Config  # its unet_config
    text_width: int
    pooled_width: int = 0
    tokens: int = 16
    cfg: float = 1.0
    frames: int = 0  # latent frames, for a video model
    has_file: bool = True  # False where detection fixes the width, so that no stock loader takes a small file
    config_in_file: bool = False  # the host reads this family's config from the file's metadata
    quantisation: str | None = None
    extras: Callable[[torch.Size], Config] | None = None  # more conditioning, given the latent's shape


def _unet(mult: list[int], res_blocks: list[int], down: list[int], middle: int, up: list[int], **more: Any) -> Config:
    """`down`, `middle` and `up` are transformer depths. `up` has one more entry a level, the outermost level first."""
    return dict(
        image_size=32, in_channels=4, out_channels=4, model_channels=320, use_spatial_transformer=True, legacy=False,
        channel_mult=mult, num_res_blocks=res_blocks, transformer_depth=down, transformer_depth_middle=middle,
        transformer_depth_output=up, context_dim=768, use_linear_in_transformer=False, adm_in_channels=None,
    ) | more  # fmt: skip


def _changed(family: Family, host_class: str | None = None, **config: Any) -> Family:
    return replace(family, host_class=host_class or family.host_class, config=family.config | config)


def _image(shape: torch.Size) -> Config:
    return {"concat_latent_image": noise("image", shape, 0)}


def _masked_image(shape: torch.Size) -> Config:
    return _image(shape) | {"concat_mask": (noise("mask", (1, 1, *shape[2:]), 0) > 0).float()}


def _first_frame(shape: torch.Size) -> Config:
    vision = SimpleNamespace(penultimate_hidden_states=noise("vision", (1, 257, 1280), 0))
    return _masked_image(shape) | {"clip_vision_output": vision}


def _control_video(shape: torch.Size) -> Config:
    return {"vace_frames": [noise("video", (shape[0], 32, *shape[2:]), 0)]}


def _lyrics(shape: torch.Size) -> Config:
    return {"conditioning_lyrics": noise("lyrics", (1, 16, 64), 0)}


def _llama_layers(shape: torch.Size) -> Config:
    return {"conditioning_llama3": noise("llama", (1, 4, 16, 64), 0)}


_XL = dict(context_dim=2048, use_linear_in_transformer=True, adm_in_channels=2816, num_classes="sequential")
_TEMPORAL = dict(
    in_channels=8, context_dim=1024, use_linear_in_transformer=True, adm_in_channels=768, num_classes="sequential",
    use_temporal_attention=True, use_temporal_resblock=True, extra_ff_mix_layer=True, use_spatial_context=True,
    merge_strategy="learned_with_images", merge_factor=0.0, video_kernel_size=[3, 1, 1],
)  # fmt: skip
_FLUX = dict(
    image_model="flux", hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2, axes_dim=[16, 56, 56],
    in_channels=16, out_channels=16, patch_size=2, context_in_dim=64, vec_in_dim=64, mlp_ratio=4.0, theta=10000,
    qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
)  # fmt: skip
_FLUX2 = _FLUX | dict(
    image_model="flux2", axes_dim=[32] * 4, in_channels=128, out_channels=128, patch_size=1, vec_in_dim=None,
    mlp_ratio=3.0, theta=2000, qkv_bias=False, ops_bias=False, global_modulation=True, mlp_silu_act=True,
    txt_ids_dims=[3],
)  # fmt: skip
_CHROMA = {key: value for key, value in _FLUX.items() if key != "guidance_embed"} | dict(
    image_model="chroma", in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=128, n_layers=2
)
_HUNYUAN = {key: value for key, value in _FLUX.items() if key != "txt_ids_dims"} | dict(
    image_model="hunyuan_video", patch_size=[1, 2, 2], vec_in_dim=768, theta=256, byt5=False, meanflow=False,
    meanflow_sum=False, use_cond_type_embedding=False, vision_in_dim=None,
)  # fmt: skip
_SD3 = dict(
    depth=3, in_channels=16, out_channels=16, patch_size=2, input_size=None, adm_in_channels=2048,
    num_patches=64 * 64, pos_embed_max_size=64, pos_embed_scaling_factor=None,
    context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 192}},
)  # fmt: skip
_WAN = dict(image_model="wan2.1", model_type="t2v", dim=256, num_heads=2, ffn_dim=512, num_layers=2, in_dim=16)
_LTX2 = dict(
    image_model="ltxav", num_layers=2, caption_channels=64, num_attention_heads=2, attention_head_dim=64,
    cross_attention_dim=128, audio_num_attention_heads=2, audio_attention_head_dim=32, audio_cross_attention_dim=64,
    connector_num_attention_heads=2, connector_attention_head_dim=32, rope_type="split",
    use_middle_indices_grid=True, causal_temporal_positioning=True,
)  # fmt: skip
_QWEN = dict(image_model="qwen_image", num_layers=2, num_attention_heads=2, joint_attention_dim=64)
_Z_IMAGE = dict(
    image_model="lumina2", dim=256, n_layers=2, n_heads=2, n_kv_heads=2, in_channels=16, cap_feat_dim=64, qk_norm=True,
    axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0, ffn_dim_multiplier=8 / 3,
    z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32,
)  # fmt: skip
_ACE = dict(
    audio_model="ace1.5", hidden_size=128, intermediate_size=256, num_heads=2, num_kv_heads=1, head_dim=64,
    encoder_hidden_size=128, encoder_intermediate_size=256, encoder_num_heads=2, text_hidden_dim=64, fsq_dim=128,
    num_dit_layers=4, num_lyric_layers=2, num_timbre_layers=2, num_tokenizer_layers=2, sliding_window=4,
)  # fmt: skip
_ANIMA = dict(
    image_model="anima", model_channels=256, num_blocks=2, num_heads=2, crossattn_emb_channels=64, in_channels=16,
    out_channels=16, patch_spatial=2, patch_temporal=1, max_img_h=240, max_img_w=240, max_frames=128,
    pos_emb_cls="rope3d", pos_emb_learnable=True, use_adaln_lora=True, adaln_lora_dim=32,
    rope_enable_fps_modulation=False,
)  # fmt: skip
_HIDREAM = dict(
    image_model="hidream", num_layers=2, num_single_layers=2, num_attention_heads=2, in_channels=16, out_channels=16,
    patch_size=2, caption_channels=[64, 64], text_emb_dim=64, axes_dims_rope=[64, 32, 32], llama_layers=[0, 1, 2, 3],
    num_routed_experts=2,
)  # fmt: skip

_sd15 = Family("SD15", _unet([1], [1], [1], 1, [1, 1]), 768, tokens=77, cfg=4.0)
# The host knows SDXL by its list of depths, and KOALA's is the shortest. All attention sits on the second level.
_sdxl = Family("KOALA_700M", _unet([1, 1], [1, 2], [0, 2, 5], 2, [0, 0, 2, 0, 0], **_XL), 2048, 1280, 77, cfg=4.0)
_svd = Family("SVD_img2vid", _unet([1], [8], [1] * 6 + [0, 0], 1, [0] * 9, **_TEMPORAL), 1024, tokens=1, cfg=2.5)
_flux = Family("Flux", _FLUX, 64, 64)
_wan = Family("WAN21_T2V", _WAN, 4096, cfg=4.0, frames=2)
_qwen = Family("QwenImage", _QWEN, 64, frames=1, has_file=False)

SMALL = {
    "sd15": _sd15,
    "sd15_inpaint": replace(_changed(_sd15, in_channels=9), extras=_masked_image),
    "sd15_ip2p": replace(_changed(_sd15, "SD15_instructpix2pix", in_channels=8), extras=_image),
    "sdxl": _sdxl,
    "svd": replace(_svd, extras=_image),  # its frames are the batch
    "sd3": Family("SD3", _SD3, 4096, 2048, cfg=4.0),  # three blocks, because the last one differs
    "flux": _flux,
    "flux_fp8": replace(_flux, quantisation="fp8"),
    "flux_fp8_scaled": replace(_flux, quantisation="fp8_scaled"),
    "flux_int8": replace(_flux, quantisation="int8"),
    "flux2": Family("Flux2", _FLUX2, 64),
    "chroma": Family("Chroma", _CHROMA, 64, has_file=False),
    "hunyuan_video": Family("HunyuanVideo", _HUNYUAN, 64, 768, frames=2),
    "wan": _wan,
    "wan_i2v": replace(_changed(_wan, "WAN21_I2V", model_type="i2v", in_dim=36), extras=_first_frame),
    "wan_vace": replace(
        _changed(_wan, "WAN21_Vace", model_type="vace", num_layers=3, vace_layers=3, vace_in_dim=96),
        extras=_control_video,
    ),  # three blocks, because the first VACE block differs
    "ltx2": Family("LTXAV", _LTX2, 128, frames=2, config_in_file=True),
    "qwen_image": _qwen,
    "z_image": Family("ZImage", _Z_IMAGE, 64, has_file=False),
    "ace_step": Family("ACEStep15", _ACE, 64, has_file=False, extras=_lyrics),
    "anima": Family("Anima", _ANIMA, 64, frames=1, has_file=False),
    "hidream": Family("HiDream", _HIDREAM, 64, 64, has_file=False, extras=_llama_layers),
}

_FLUX_FULL = _FLUX | dict(hidden_size=3072, num_heads=24, depth=1, context_in_dim=4096, vec_in_dim=768)

FAMILIES = SMALL | {
    # The same kinds of block as "svd", without the depth that the host's detection asks of a file.
    "svd_shallow": replace(SMALL["svd"], config=_unet([1], [1], [1], 1, [1, 1], **_TEMPORAL), has_file=False),
    "sd15_full": replace(_sd15, config=_unet([1, 2, 4, 4], [2] * 4, [1] * 6 + [0, 0], 1, [1] * 9 + [0] * 3)),
    "sdxl_full": replace(
        _sdxl,
        host_class="SDXL",
        config=_unet([1, 2, 4], [2] * 3, [0, 0, 2, 2, 10, 10], 10, [0] * 3 + [2] * 3 + [10] * 3, **_XL),
    ),
    "flux_full": Family("Flux", _FLUX_FULL, 4096, 768, tokens=256),
    "flux_fp8_full": Family("Flux", _FLUX_FULL, 4096, 768, tokens=256, quantisation="fp8_scaled"),
    "wan_full": replace(_changed(_wan, dim=5120, num_heads=40, ffn_dim=13824), tokens=512),
    "qwen_image_full": Family("QwenImage", dict(image_model="qwen_image", num_layers=2), 3584, tokens=128, frames=1),
}
