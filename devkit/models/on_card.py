"""ComfyUI in this process on a CUDA card, real or mock, with a chosen share of a model's weights resident."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..host import import_host
from ..meter import relative_error
from .adapters import with_lora
from .sampling import Case, load_case
from .weights import noise

_PAGE = 32 * 2**20
_PINNED = 2


@functools.cache
def start_host() -> Path:
    """As main.py starts on an NVIDIA card. Each `loaded` then says whether dynamic VRAM is on."""
    control = importlib.import_module("comfy_aimdo.control")
    control.init()
    control.set_log_warning()
    folder = import_host(args=["--cuda-malloc"] if torch.cuda.get_allocator_backend() != "native" else [])
    importlib.import_module("comfy.model_management")
    assert control.init_devices(range(torch.cuda.device_count())), "comfy_aimdo did not start"
    return folder


@contextmanager
def dynamic_vram(enabled: bool = True) -> Iterator[None]:
    start_host()
    import comfy.memory_management
    import comfy.model_management as management
    import comfy.model_patcher as patchers

    kind = patchers.ModelPatcherDynamic if enabled else patchers.ModelPatcher
    with (
        mock.patch.object(patchers, "CoreModelPatcher", kind),
        mock.patch.object(comfy.memory_management, "aimdo_enabled", enabled),
    ):
        try:
            yield
        finally:
            end_node()
            management.unload_all_models()


def end_node() -> None:
    """What the host's executor does after each node."""
    import comfy.model_management
    import comfy.model_prefetch

    comfy.model_management.reset_cast_buffers()
    comfy.model_prefetch.cleanup_prefetch_queues()


@contextmanager
def loaded(
    family: str, dtype: torch.dtype | None = None, *, dynamic: bool = True, share: float = 1.0, lora: float = 0
) -> Iterator[Case]:
    """`share` of the weights have room on the card, and the rest come over at each call. `lora` is a strength."""
    with dynamic_vram(dynamic):
        import comfy.model_management as management

        case = load_case(family, dtype=dtype)
        case.model = with_lora(case.model, float(lora)) if lora else case.model
        reserved = management.EXTRA_RESERVED_VRAM
        try:
            # The room that the host keeps for adding a LoRA is as large as a small model, so none would load in part.
            with mock.patch("comfy.model_patcher.low_vram_patch_estimate_vram", lambda *_: 0):
                if share < 1:
                    (_limit_pages if dynamic else _limit_free_memory)(case.model, share)
                yield case
        finally:
            management.EXTRA_RESERVED_VRAM = reserved


@torch.inference_mode()
def _limit_free_memory(patcher: Any, share: float) -> None:
    """As --reserve-vram does. The host keeps some of the room for layers on their way, so this feels its way up."""
    import comfy.model_management as management

    management.unload_all_models()
    management.EXTRA_RESERVED_VRAM += management.get_free_memory() - management.minimum_inference_memory()
    while resident_share(patcher) < 0.7 * share:
        management.unload_all_models()
        management.EXTRA_RESERVED_VRAM -= patcher.model_size() // 10
        management.load_models_gpu([patcher])


def _limit_pages(patcher: Any, share: float) -> None:
    """Dynamic VRAM keeps whole pages, each larger than a small model. So the model is laid across a page's end."""
    from comfy.patcher_extension import CallbacksMP
    from comfy_aimdo.model_vbar import ModelVBAR

    room = int(patcher.model_size() * share)
    addresses = patcher.model.dynamic_vbars[patcher.load_device] = ModelVBAR(10 * patcher.model_size() + _PAGE, 0)
    if padding := -room % _PAGE:
        addresses.alloc(padding)
    patcher.add_callback(CallbacksMP.ON_LOAD, lambda *_: addresses.set_watermark(room + padding))


def layers(patcher: Any) -> list[Any]:
    found = patcher.model.diffusion_model.modules()
    return [layer for layer in found if hasattr(layer, "comfy_cast_weights") and layer.weight is not None]


def resident_share(patcher: Any) -> float:
    """By bytes, after sampling."""
    every = layers(patcher)
    resident = [layer for layer in every if layer.weight.is_cuda or getattr(layer, "_v_signature", None) is not None]
    return float(sum(layer.weight.nbytes for layer in resident) / sum(layer.weight.nbytes for layer in every))


def leftovers(patcher: Any) -> list[str]:
    """What a block call must not leave behind."""
    found = ["a record of a transfer" for layer in layers(patcher) if "_prefetch" in vars(layer)]
    patches = [getattr(layer, "weight_lowvram_function", None) for layer in layers(patcher)]
    found += ["a prepared LoRA" for patch in patches if patch and patch.prepared_patches]
    found += ["Kiln's forward" for module in patcher.model.modules() if "forward" in vars(module)]
    pages = patcher._vbar_get().get_residency() if patcher.is_dynamic() else []
    return found + ["a pinned page" for page in pages if page & _PINNED]


def jittered(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With other last bits, in that precision."""
    return tensor * (1 + torch.finfo(dtype).eps * noise("jitter", tensor.shape, 0).sign().to(tensor))


def reference(case: Case, model: Any = None, **settings: Any) -> tuple[torch.Tensor, float]:
    """Eager's latent, and a bound for rounding: twice as far as it moves when the last bits of the inputs change."""
    model = model or case.model
    dtype = model.model.manual_cast_dtype or model.model.get_dtype()

    def change(apply_model: Any, call: dict[str, Any]) -> torch.Tensor:
        return apply_model(jittered(call["input"], dtype), call["timestep"], **call["c"])  # type: ignore[no-any-return]

    shaken = model.clone()
    shaken.set_model_unet_function_wrapper(change)
    if model.is_dynamic() and model.patches:
        # The first cast of a resident layer gives its patched weight unrounded, and later ones rounded.
        once: dict[str, Any] = settings | {"steps": 1}
        case.sample(model, **once)
    moved, expected = case.sample(shaken, **settings), case.sample(model, **settings)
    return expected, 2 * relative_error(moved, expected)
