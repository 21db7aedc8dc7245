"""Small seeded files in place of the public ones that the templates name. Some need the `shallow` pack."""

import io
import json
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import models
from .host import import_host
from .models.diffusion import model_weights
from .models.encoders import clip_l_weights, vae_weights
from .models.weights import Weights, cached_file, prefixed, seeded_weights
from .paths import ROOT

SHALLOW = ROOT / "devkit" / "shallow"
_CHANGES = json.loads((SHALLOW / "changes.json").read_text(encoding="utf-8"))


def _encoder(kind: type, config_file: str) -> Weights:
    import comfy.ops

    file = import_host() / "comfy" / config_file
    config = json.loads(file.read_text(encoding="utf-8")) | _CHANGES[file.name]
    return seeded_weights(kind(config, torch.float16, "cpu", comfy.ops.manual_cast), 0)


def _sdxl_encoders() -> Weights:
    from comfy.clip_model import CLIPTextModel

    big = prefixed("conditioner.embedders.1.model.transformer.", _encoder(CLIPTextModel, "clip_config_bigg.json"))
    return big | prefixed("conditioner.embedders.0.transformer.", clip_l_weights(0))


def _svd_encoders() -> Weights:
    from comfy.clip_model import CLIPVisionModelProjection

    weights = _encoder(CLIPVisionModelProjection, "clip_vision_config_h.json")
    weights["vision_model.encoder.layers.30.layer_norm1.weight"] = torch.ones(1)  # the host knows ViT-H by this name
    return prefixed("conditioner.embedders.0.open_clip.model.visual.", weights)


def _checkpoint(family: str, encoders: Callable[[], Weights]) -> Path:
    def build() -> Weights:
        model = prefixed("model.diffusion_model.", model_weights(family, 0))
        return model | prefixed("first_stage_model.", vae_weights("kl", 0)) | encoders()

    return cached_file("checkpoints", f"{family}-shallow", [models.FAMILIES[family].config, _CHANGES], build)


def _tokenizer() -> torch.Tensor:
    import sentencepiece

    model = io.BytesIO()
    options: Any = {"model_type": "char", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
    letters = iter([string.ascii_lowercase])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=letters, model_writer=model, vocab_size=30, **options)
    return torch.tensor(list(model.getvalue()), dtype=torch.uint8)


def _t5(name: str) -> Path:
    def build() -> Weights:
        from comfy.text_encoders.t5 import T5

        weights = _encoder(T5, f"text_encoders/{name}_config_xxl.json")
        weights["encoder.block.23.layer.1.DenseReluDense.wi_1.weight"] = torch.ones(10240, 1)  # and T5-XXL by this one
        return weights | ({"spiece_model": _tokenizer()} if name == "umt5" else {})

    return cached_file("text_encoders", f"{name}-shallow", _CHANGES, build)


STAND_INS: dict[str, Callable[[], Path]] = {
    "v1-5-pruned-emaonly-fp16.safetensors": lambda: models.checkpoint_file("sd15"),
    "sd-v1-5-inpainting.ckpt": lambda: models.checkpoint_file("sd15_inpaint"),
    "instruct-pix2pix-00-22000.safetensors": lambda: models.checkpoint_file("sd15_ip2p"),
    "sd_xl_base_1.0.safetensors": lambda: _checkpoint("sdxl", _sdxl_encoders),
    "sdxl_lightning_4step.safetensors": lambda: _checkpoint("sdxl", _sdxl_encoders),
    "diffusion_pytorch_model_promax.safetensors": lambda: models.controlnet_file("sdxl"),
    "svd_xt.safetensors": lambda: _checkpoint("svd", _svd_encoders),
    "flux1-dev.safetensors": lambda: models.model_file("flux"),
    "flux_realism_lora.safetensors": lambda: models.lora_file("flux"),
    "clip_l.safetensors": models.clip_l_file,
    "t5xxl_fp8_e4m3fn_scaled.safetensors": lambda: _t5("t5"),
    "ae.safetensors": lambda: models.vae_file("kl16"),
    "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors": lambda: models.model_file("wan"),
    "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors": lambda: models.model_file("wan", seed=1),
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": lambda: _t5("umt5"),
    "wan_2.1_vae.safetensors": lambda: models.vae_file("wan"),
}
