"""Recipes for image models, by the name of their class in comfy.supported_models."""

from dataclasses import replace

import torch

from .recipe import Recipe, known, masked, token_ids, values

_unet = known("sd15").but(model_channels=64, channel_mult=[1, 2], num_res_blocks=[1, 1], transformer_depth=[1, 1])
_unet = _unet.but(transformer_depth_output=[1] * 4)
_linear = _unet.but(use_linear_in_transformer=True)
_labelled = _linear.but(num_classes="sequential")
_flux, _z_image = known("flux"), known("z_image")
_CASCADE = dict(c_cond=64, c_hidden=[64, 64], nhead=[2, 2], blocks=[[2, 2], [2, 2]], block_repeat=[[1, 2], [2, 1]])
_RADIANCE = dict(
    image_model="chroma_radiance", in_channels=3, out_channels=3, patch_size=4, nerf_hidden_size=16, nerf_mlp_ratio=2,
    nerf_depth=2, nerf_max_freqs=4, nerf_tile_size=512, nerf_final_head_type="conv",
    nerf_embedder_dtype=torch.float32, use_x0=False, use_sequential_txt_ids=False,
)  # fmt: skip
_PIXEL_DIT = dict(
    num_groups=2, hidden_size=128, pixel_attn_hidden_size=64, pixel_num_groups=2, patch_depth=2, txt_embed_dim=64
)
_OMNIGEN = dict(hidden_size=192, num_layers=2, num_attention_heads=2, num_kv_heads=1, axes_dim_rope=[32] * 3)
_TWO_HEADS = dict(num_layers=2, num_attention_heads=2)
_O1_TEXT = dict(
    hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1
)
_O1_VISION = dict(hidden_size=32, intermediate_size=64, depth=2, num_heads=2)
_HYDIT = dict(
    hidden_size=128, depth=4, num_heads=2, text_states_dim=64, text_states_dim_t5=64, text_len=11, text_len_t5=8
)


def _two_prompts(shape: object, tokens: int) -> dict[str, torch.Tensor]:
    masks = {"attention_mask": torch.ones(1, 11), "attention_mask_mt5xl": torch.ones(1, 8)}
    # Its tokenizer pads every prompt to one length.
    return masks | {"cross_attn": values(1, 11, 64), "conditioning_mt5xl": values(1, 8, 64)}


def _one_frame(recipe: Recipe) -> Recipe:
    return replace(recipe, latents=lambda shape, run: [[*shape[:2], 1, *shape[3:]]])


RECIPES = {
    "SD15": _unet.serving("SD15_instructpix2pix"),
    "SD20": _linear.serving("SD21UnclipL", "SD21UnclipH"),
    "LotusD": replace(_labelled.but(adm_in_channels=4), text_width=768),
    "Stable_Zero123": replace(
        _unet.but(in_channels=8),
        state=lambda: {"cc_projection.weight": values(768, 772) / 28, "cc_projection.bias": values(768)},
    ),
    "SDXL": replace(_labelled.but(adm_in_channels=2816), pooled_width=1280).serving(
        "SDXL_instructpix2pix", "SDXLRefiner", "SSD1B", "KOALA_700M", "KOALA_1B", "Segmind_Vega"
    ),
    "SD_X4Upscaler": _linear.but(
        in_channels=7,
        channel_mult=[1, 1, 2, 2],
        num_res_blocks=[1] * 4,
        transformer_depth=[0, 1, 1, 1],
        transformer_depth_output=[0] * 2 + [1] * 6,
    ),
    "Stable_Cascade_C": Recipe(
        _CASCADE | dict(stable_cascade_stage="c", c_clip_text=64, c_clip_text_pooled=64), 64, 64
    ),
    "Stable_Cascade_B": Recipe(
        _CASCADE | dict(stable_cascade_stage="b", c_clip=64, level_config=["CT", "CTA"]), 64, 64, scale=2
    ).given(lambda shape, tokens: {"stable_cascade_prior": values(1, 16, shape[2] // 4, shape[3] // 4)}),
    "SD3": known("sd3"),
    "AuraFlow": Recipe(dict(dim=128, n_layers=4, n_double_layers=2, n_heads=2, global_conddim=128, cond_seq_dim=64)),
    "PixArtAlpha": Recipe(dict(hidden_size=96, depth=2, num_heads=2, caption_channels=64, pe_interpolation=1), scale=4)
    .given(lambda shape, tokens: {"width": 8 * shape[3], "height": 8 * shape[2]})
    .serving("PixArtSigma"),
    "HunyuanDiT": Recipe(_HYDIT, extras=_two_prompts).serving("HunyuanDiT1"),
    "Flux": _flux.serving("FluxInpaint", "FluxSchnell"),
    "LongCatImage": _flux.but(guidance_embed=False, vec_in_dim=None, txt_ids_dims=[1, 2]),
    "Flux2": known("flux2"),
    "Chroma": known("chroma"),
    "ChromaRadiance": replace(known("chroma").but(**_RADIANCE), scale=2),
    "HunyuanImage21": known("hunyuan_video")
    .but(in_channels=64, out_channels=64, patch_size=[1, 1], axes_dim=[64, 64], vec_in_dim=None, byt5=True)
    .given(lambda shape, tokens: {"conditioning_byt5small": values(1, 6, 1472)}),
    "HunyuanImage21Refiner": _one_frame(
        known("hunyuan_video").but(in_channels=128, out_channels=64, patch_size=[1, 1, 1], vec_in_dim=None)
    ),
    "ZImage": _z_image,
    "Lumina2": _z_image.but(z_image_modulation=False, pad_tokens_multiple=None, n_kv_heads=1, time_scale=1.0),
    "ZImagePixelSpace": replace(
        _z_image.but(in_channels=3, patch_size=4, decoder_in_channels=48, decoder_hidden_size=64), scale=2
    ),
    "PixelDiTT2I": Recipe(_PIXEL_DIT, scale=8),
    "PiD": Recipe(_PIXEL_DIT | dict(lq_hidden_dim=32, lq_num_res_blocks=2), scale=8).given(
        lambda shape, tokens: {
            "lq_latent": values(1, 16, shape[2] // 32, shape[3] // 32),
            "degrade_sigma": torch.zeros(1),
        }
    ),
    "HiDream": known("hidream").but(num_routed_experts=4),
    "HiDreamO1": Recipe(dict(text_config_overrides=_O1_TEXT, vision_config_overrides=_O1_VISION), scale=16).given(
        lambda shape, tokens: {"text_input_ids": token_ids(tokens)}
    ),
    "Omnigen2": Recipe(_OMNIGEN | dict(text_feat_dim=64), extras=masked),
    "Boogu": Recipe(_OMNIGEN | dict(instruction_feat_dim=64, num_double_stream_layers=2), extras=masked),
    "QwenImage": _one_frame(known("qwen_image")),
    "MageFlow": Recipe(_TWO_HEADS | dict(joint_attention_dim=64)),
    "JoyImage": _one_frame(Recipe(_TWO_HEADS | dict(hidden_size=256, text_dim=64))),
    "Ideogram4": Recipe(_TWO_HEADS | dict(intermediate_size=256, adaln_dim=64, llm_features_dim=64)),
    "Krea2": _one_frame(
        Recipe(dict(features=256, txtdim=64, heads=2, kvheads=1, layers=2, txtlayers=3, txtheads=2, txtkvheads=2), 192)
    ),
    "Lens": Recipe(_TWO_HEADS | dict(enc_hidden_dim=32, selected_layer_index=(0, 1))),
    "Kandinsky5Image": Recipe(
        dict(model_dim=128, ff_dim=256, time_dim=64, in_text_dim=64, visual_embed_dim=64, num_visual_blocks=2), 64, 768
    ),
    "Anima": _one_frame(known("anima")),
    "CosmosT2IPredict2": known("anima").but(image_model="cosmos_predict2").serving("CosmosI2VPredict2"),
    "ErnieImage": Recipe(_TWO_HEADS | dict(hidden_size=256, ffn_hidden_size=512, text_in_dim=64)),
}
