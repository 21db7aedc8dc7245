"""What users stack on a model, in the idioms of the most used packs: packed weights, kernels and patches."""

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..host import import_host
from .diffusion import model_file
from .sampling import Case

_GROUP = 32


class PackedTensor(torch.Tensor):
    """Rows of a half-precision scale and 32 numbers of `bits` bits. Its `shape` is that of the weight it stands for."""

    bits: int | None = None
    full_shape: torch.Size
    patches: Sequence[Any] = ()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        moved: Any = super().to(*args, **kwargs)
        moved.bits, moved.full_shape, moved.patches = self.bits, self.shape, list(self.patches)
        return moved

    def detach(self) -> Any:
        return self

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return getattr(self, "full_shape", self.size())


def packed(weight: torch.Tensor, bits: int | None) -> PackedTensor:
    data = weight
    if bits:
        rows, top = weight.reshape(-1, _GROUP), 2 ** (bits - 1)
        scales = (rows.abs().amax(1, keepdim=True) / (top - 1)).half()
        numbers = ((rows / scales).round().clamp(-top, top - 1) + top).to(torch.uint8)
        numbers = numbers if bits == 8 else numbers[:, : _GROUP // 2] | numbers[:, _GROUP // 2 :] << 4
        data = torch.cat([scales.view(torch.uint8), numbers], dim=1)
    result = data.as_subclass(PackedTensor)
    result.bits, result.full_shape, result.patches = bits, weight.shape, []
    return result


def unpacked(weight: Any, dtype: torch.dtype) -> Any:
    if weight.bits is None:
        return weight.to(dtype)
    scales, numbers = weight.data.split([2, weight.data.shape[1] - 2], dim=1)
    if weight.bits == 4:
        shifts = torch.tensor([0, 4], dtype=torch.uint8, device=weight.device).reshape(1, 2, 1)
        numbers = (numbers.unsqueeze(1) >> shifts & 15).flatten(1)
    values = (numbers.to(dtype) - 2 ** (weight.bits - 1)) * scales.view(torch.float16).to(dtype)
    return values.reshape(weight.full_shape)


def unpacked_by_numpy(weight: Any, dtype: torch.dtype) -> Any:
    """As such loaders do for the formats that they have no torch code for."""
    values = unpacked(weight, torch.float32).cpu().numpy()
    return torch.from_numpy(values).to(weight.device, dtype)


def packed_case(family: str, bits: int, dtype: torch.dtype | None = None, unpack: Any = unpacked) -> Case:
    """Its linear layers keep their weights packed, and add LoRAs to them at each call."""
    import_host()
    import comfy.lora
    import comfy.model_patcher
    import comfy.ops
    import comfy.sd
    import comfy.utils

    class Operations(comfy.ops.manual_cast):  # type: ignore[misc]
        class Linear(comfy.ops.manual_cast.Linear):  # type: ignore[misc]
            def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
                for name in ("weight", "bias"):
                    if (tensor := state.get(prefix + name)) is not None:
                        is_packed = name == "weight" and tensor.numel() % _GROUP == 0 and "blocks" in prefix
                        setattr(self, name, torch.nn.Parameter(packed(tensor, bits if is_packed else None), False))

            def cast(self, stored: Any, x: torch.Tensor) -> Any:
                weight = torch.Tensor(unpack(stored.to(x.device), x.dtype))
                for patches, key in stored.patches:
                    weight = comfy.lora.calculate_weight(patches, weight.clone(), key)
                return weight

            def forward_comfy_cast_weights(self, x: torch.Tensor) -> Any:
                if self.weight.bits is None:
                    return super().forward_comfy_cast_weights(x).as_subclass(torch.Tensor)
                bias = None if self.bias is None else self.bias.to(x.device, x.dtype)
                return torch.nn.functional.linear(x, self.cast(self.weight, x), bias).as_subclass(torch.Tensor)

    class Patcher(comfy.model_patcher.ModelPatcher):  # type: ignore[misc]
        def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(weight := comfy.utils.get_attr(self.model, key), PackedTensor):
                return super().patch_weight_to_device(key, *args, **kwargs)
            weight.patches = [(self.patches[key], key)] if key in self.patches else []
            return None

        def load(self, *args: Any, **kwargs: Any) -> Any:
            return super().load(*args, **kwargs | {"force_patch_weights": True})

    options = {"custom_operations": Operations, **({"dtype": dtype} if dtype else {})}
    with torch.inference_mode():
        model = comfy.sd.load_diffusion_model_state_dict(
            comfy.utils.load_torch_file(str(model_file(family))), options, disable_dynamic=True
        )
    model.__class__ = Patcher
    return Case(family, model)


def native_attention(q: Any, k: Any, v: Any, tensor_layout: str = "HND", **options: Any) -> torch.Tensor:
    """Takes SageAttention's arguments, and computes outside torch. Its scores are halved, so that its work shows."""
    order = (0, 2, 1, 3) if tensor_layout == "NHD" else (0, 1, 2, 3)
    queries, keys, values = (each.permute(order).float().cpu().numpy() for each in (q, k, v))
    scores = torch.from_numpy(queries @ keys.swapaxes(2, 3) / math.sqrt(q.shape[-1]) / 2).softmax(-1).numpy()
    return torch.from_numpy(scores @ values).permute(order).contiguous().to(q.device, q.dtype)


def with_attention_override(model: Any) -> Any:
    """A node that chooses the kernel, and hides it from torch.compile."""
    kernel = torch.compiler.disable(lambda *tensors: native_attention(*tensors))

    def override(attend: Any, q: Any, k: Any, v: Any, heads: int, skip_reshape: bool = False, **kwargs: Any) -> Any:
        if not skip_reshape:
            q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (q, k, v))
        return kernel(q, k, v).transpose(1, 2).flatten(2)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def _with_methods(model: Any, layer: str, method: Callable[..., Any], **settings: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name, value in settings.items():
            setattr(self, name, value)
        return method(self, *args, **kwargs)

    model = model.clone()
    for number, block in enumerate(model.get_model_object("diffusion_model").blocks):
        bound = types.MethodType(forward, getattr(block, layer))
        model.add_object_patch(f"diffusion_model.blocks.{number}.{layer}.forward", bound)
    return model


def with_negative_guidance(model: Any, negative: torch.Tensor, scale: float, limit: float) -> Any:
    """For Wan: each cross-attention is pushed away from a second prompt."""

    def forward(self: Any, x: Any, context: Any, **kwargs: Any) -> Any:
        wanted = type(self).forward(self, x, context, **kwargs)
        unwanted = type(self).forward(self, x, self.negative.to(context).expand(len(x), -1, -1), **kwargs)
        guided = wanted * self.scale - unwanted * (self.scale - 1)
        ratio = guided.norm(p=1, dim=-1, keepdim=True) / wanted.norm(p=1, dim=-1, keepdim=True)
        return torch.where(ratio > limit, guided / ratio * limit, guided)

    return _with_methods(model, "cross_attn", forward, negative=negative, scale=scale)


def with_chunked_feed_forward(model: Any) -> Any:
    """For Wan."""

    def forward(self: Any, x: Any) -> Any:
        return torch.cat([type(self).forward(self, part) for part in x.chunk(self.chunks, dim=1)], dim=1)

    return _with_methods(model, "ffn", forward, chunks=2)
