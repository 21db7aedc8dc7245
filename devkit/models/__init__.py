"""The host's real model classes with seeded weights: as files for its stock loaders, or ready to sample in-process.

Files are built on first use and kept in `.dev/models`. Another `seed` gives another checkpoint of one architecture.
"""

from .adapters import LORA_KINDS, control_lora_file, controlnet_file, lora_file, lora_weights, with_lora
from .diffusion import checkpoint_file, load_model, model_file
from .encoders import clip_l_file, load_text_encoder, load_vae, vae_file
from .families import FAMILIES, SMALL, Family
from .sampling import Case, load_case

__all__ = [
    "FAMILIES",
    "LORA_KINDS",
    "SMALL",
    "Case",
    "Family",
    "checkpoint_file",
    "clip_l_file",
    "control_lora_file",
    "controlnet_file",
    "load_case",
    "load_model",
    "load_text_encoder",
    "load_vae",
    "lora_file",
    "lora_weights",
    "model_file",
    "vae_file",
    "with_lora",
]
