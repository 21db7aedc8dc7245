"""Recipes for models of sound and of shapes, by the name of their class in comfy.supported_models."""

import torch

from .recipe import Recipe, known, token_ids, values
from .subject import seed

_STABLE_AUDIO = dict(audio_model="dit1.0", embed_dim=128, depth=2, num_heads=2)
_STABLE_AUDIO_3 = _STABLE_AUDIO | dict(
    io_channels=256, global_cond_dim=768, project_cond_tokens=True, global_cond_shared_embed=True,
    global_cond_type="adaLN", timestep_features_type="expo", norm_type="rms_norm", num_memory_tokens=4,
    local_add_cond_dim=257, attn_kwargs={"qk_norm": "rms", "differential": True},
)  # fmt: skip
_ACE = dict(num_layers=2, inner_dim=128, num_attention_heads=2, text_embedding_dim=64, ssl_encoder_depths=[1, 1])
_HUNYUAN_3D = dict(context_in_dim=64, hidden_size=128, num_heads=2, depth=2, depth_single_blocks=2)
_HUNYUAN_3D_21 = dict(
    hidden_size=128, context_dim=64, depth=5, num_heads=2, num_moe_layers=2, num_experts=4, guidance_cond_proj_dim=None
)
_TRIPO = dict(q_token_length=32, model_channels=128, cond_channels=64, num_blocks=2)


def _durations(features: str) -> dict[str, torch.Tensor]:
    from comfy.ldm.audio.embedders import NumberConditioner

    seed(embedder := NumberConditioner(768, fourier_features_type=features))
    weights = embedder.state_dict().items()
    return {
        f"conditioner.conditioners.seconds_{end}.{name}": each for end in ("start", "total") for name, each in weights
    }


RECIPES = {
    "StableAudio": Recipe(_STABLE_AUDIO | dict(embed_dim=768, num_heads=12), 768, state=lambda: _durations("learned")),
    "StableAudio3": Recipe(_STABLE_AUDIO_3, 768, state=lambda: _durations("expo")),
    "ACEStep": Recipe(_ACE, latents=lambda shape, run: [[1, 8, 16, 20 + 14 * run]]).given(
        lambda shape, tokens: {"conditioning_lyrics": token_ids(tokens + 2)}
    ),
    "ACEStep15": known("ace_step"),
    "Hunyuan3Dv2": Recipe(_HUNYUAN_3D).serving("Hunyuan3Dv2mini"),
    "Hunyuan3Dv2_1": Recipe(_HUNYUAN_3D_21),
    "TripoSplat": Recipe(_TRIPO, latents=lambda shape, run: [[1, 32, 16], [1, 1, 5]]).given(
        lambda shape, tokens: {"reference_latents": [values(1, 128, 2, 3)]}
    ),
}

# The host lists these with the diffusion models, but their nodes call them directly.
NEVER_SAMPLED = ("RT_DETR_v4", "SAM3", "SAM31", "DepthAnything3")
