"""Recipes for video models, by the name of their class in comfy.supported_models."""

from dataclasses import replace
from types import SimpleNamespace

from .recipe import Recipe, Shape, known, masked, values
from .subject import FRAMES

_wan = replace(known("wan").but(text_dim=64), text_width=64)
_hunyuan = known("hunyuan_video")
_hunyuan15 = _hunyuan.but(
    in_channels=65, out_channels=32, patch_size=[1, 1, 1], vec_in_dim=None, vision_in_dim=48, byt5=True,
    use_cond_type_embedding=True,
)  # fmt: skip
_H3 = dict(
    hidden_size=128, num_layers=2, num_attention_heads=2, ffn_hidden_size=256, text_dim=64, time_embed_hidden_size=64,
    time_embed_dim=64,
)  # fmt: skip
_SEEDVR = dict(
    norm_eps=1e-5, num_layers=4, mm_layers=2, mlp_type="swiglu", vid_dim=256, heads=2, txt_in_dim=64, vid_out_norm=True
)
# The host insists on the width of its MLP.
_MOCHI = dict(
    depth=3, num_heads=2, hidden_size_x=192, hidden_size_y=96, mlp_ratio_x=64.0, in_channels=12, learn_sigma=False,
    qk_norm=True, t5_feat_dim=64, use_t5=True, timestep_scale=1000.0, posenc_preserve_area=True,
)  # fmt: skip
_COSMOS = dict(
    max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2, patch_temporal=1,
    model_channels=256, num_blocks=2, num_heads=2, crossattn_emb_channels=64, pos_emb_cls="rope3d",
    block_x_format="THWBD", affline_emb_norm=True, use_adaln_lora=True, adaln_lora_dim=32,
    extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable",
)  # fmt: skip
_LTX = dict(num_layers=2, caption_channels=64, num_attention_heads=2, cross_attention_dim=128)
_COG = dict(num_attention_heads=2, num_layers=2, time_embed_dim=64, text_embed_dim=64)


def _vision(width: int = 1280) -> SimpleNamespace:
    states = values(1, 257, width)
    return SimpleNamespace(penultimate_hidden_states=states, last_hidden_state=states)


def _first_frame(shape: Shape, tokens: int) -> dict[str, object]:
    return {"concat_latent_image": values(*shape), "clip_vision_output": _vision()}


def _reference(shape: Shape) -> dict[str, object]:
    return {"reference_latents": [values(1, 16, 1, *shape[3:])]}


def _posed(shape: Shape, tokens: int) -> dict[str, object]:
    return _reference(shape) | {"pose_video_latent": values(*shape[:3], shape[3] // 2, shape[4] // 2)}


def _faces(shape: Shape, tokens: int) -> dict[str, object]:
    faces, poses = values(1, 3, 4 * shape[2] - 7, 512, 512), values(1, 16, shape[2] - 1, *shape[3:])
    return _first_frame(shape, tokens) | {"face_video_pixels": faces, "pose_video_latent": poses}


RECIPES = {
    "SVD_img2vid": replace(
        known("svd_shallow").but(model_channels=64), latents=lambda shape, run: [[FRAMES[run] + 1, *shape[1:]]]
    ).serving("SV3D_u", "SV3D_p"),
    "GenmoMochi": Recipe(_MOCHI, extras=masked),
    "LTXV": Recipe(_LTX, extras=masked),
    "LTXAV": replace(known("ltx2"), latents=lambda shape, run: [shape, [1, 8, 7 * FRAMES[run], 16]]),
    "MiniMaxH3": Recipe(_H3, latents=lambda shape, run: [[1, 24, 2 + 5 * run, *shape[3:]], [1, 32, 2, 9 + 28 * run]]),
    "HunyuanVideo": _hunyuan.serving("HunyuanVideoSkyreelsI2V"),
    "HunyuanVideoI2V": _hunyuan.but(in_channels=33).given(lambda shape, tokens: {"guiding_frame_index": 0}),
    "HunyuanVideo15": _hunyuan15.given(
        lambda shape, tokens: {"conditioning_byt5small": values(1, 6, 1472), "clip_vision_output": _vision(48)}
    ).serving("HunyuanVideo15_SR_Distilled"),
    "CosmosT2V": Recipe(_COSMOS).serving("CosmosI2V"),
    "WAN21_T2V": _wan.serving("WAN21_FlowRVS"),
    "WAN22_T2V": _wan.but(in_dim=48, out_dim=48),
    "WAN21_CausalAR_T2V": _wan,
    "WAN21_I2V": _wan.but(model_type="i2v", in_dim=36).given(_first_frame).serving("WAN21_FunControl2V"),
    "WAN21_Vace": _wan.but(model_type="vace", num_layers=3, vace_layers=3, vace_in_dim=96).given(
        lambda shape, tokens: {"vace_frames": [values(1, 32, *shape[2:])]}
    ),
    "WAN21_Camera": _wan.but(model_type="camera", in_dim=32)
    .given(lambda shape, tokens: {"camera_conditions": values(1, 24, shape[2], 8 * shape[3], 8 * shape[4])})
    .serving("WAN22_Camera"),
    "WAN22_S2V": _wan.but(model_type="s2v", audio_dim=32, audio_inject_layers=[0, 1]).given(
        lambda shape, tokens: _reference(shape) | {"audio_embed": values(1, 25, 32, 4 * shape[2])}
    ),
    "WAN21_HuMo": _wan.but(model_type="humo", in_dim=36).given(
        lambda shape, tokens: {"audio_embed": values(1, shape[2], 8, 5, 1280)}
    ),
    "WAN22_Animate": _wan.but(model_type="animate", in_dim=36, num_layers=5).given(_faces),
    "WAN21_SCAIL": _wan.but(model_type="scail", in_dim=20).given(_posed),
    "WAN21_SCAIL2": _wan.but(model_type="scail2", in_dim=20).given(_posed),
    "WAN22_WanDancer": _wan.but(model_type="wandancer", in_dim=36, audio_inject_layers=[0, 1]).given(
        lambda shape, tokens: _first_frame(shape, tokens) | {"audio_embed": values(1, 4 * shape[2], 35)}
    ),
    "SeedVR2": Recipe(_SEEDVR).given(lambda shape, tokens: {"condition": values(1, 17, *shape[2:])}),
    "Kandinsky5": Recipe(dict(model_dim=128, ff_dim=256, time_dim=64, in_text_dim=64, num_visual_blocks=2), 64, 768),
    "CogVideoX_T2V": Recipe(_COG | dict(use_rotary_positional_embeddings=True)).serving(
        "CogVideoX_I2V", "CogVideoX_Inpaint"
    ),
}
