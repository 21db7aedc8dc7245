"""A node pack that patches cross-attention as IPAdapter does: an object with weights, state and a branch on sigma."""

import torch
from comfy.ldm.modules.attention import optimized_attention


class ImagePrompt:
    def __init__(self, weight, sigma_end):
        self.weight, self.sigma_end = weight, sigma_end
        self.calls = 0
        self.keys = None

    def __call__(self, q, k, v, extra_options):
        self.calls += 1
        out = optimized_attention(q, k, v, extra_options["n_heads"])
        if extra_options["sigmas"][0].item() < self.sigma_end:
            return out
        if self.keys is None:
            self.keys = torch.randn(1, 4, q.shape[-1], generator=torch.Generator().manual_seed(0))
        keys = torch.cat([self.keys * (kind == 0) for kind in extra_options["cond_or_uncond"]]).to(q)
        # The count is part of the result, so one call too many or too few shows.
        return out + (self.weight + self.calls / 10) * optimized_attention(q, keys, keys, extra_options["n_heads"])


class ApplyImagePrompt:
    CATEGORY = "tests"
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "weight": ("FLOAT", {}), "end_at": ("FLOAT", {})}}

    def apply(self, model, weight, end_at):
        model = model.clone()
        sigma_end = model.get_model_object("model_sampling").percent_to_sigma(end_at)
        model.set_model_attn2_replace(ImagePrompt(weight, sigma_end), "middle", 0, 0)
        return (model,)


NODE_CLASS_MAPPINGS = {"ApplyImagePrompt": ApplyImagePrompt}
