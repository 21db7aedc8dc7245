"""The process-wide and per-thread torch settings that change what a block computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.attention

from ..private import (
    DeviceContext,
    get_cudnn_enabled,
    get_cudnn_sdp_enabled,
    get_current_function_mode_stack,
    get_deterministic_algorithms,
    get_flash_sdp_enabled,
    get_fp32_precision_getter,
    get_math_sdp_enabled,
    get_mem_efficient_sdp_enabled,
    get_mkldnn_enabled,
    get_overrideable_sdp_enabled,
    get_sdp_priority_order,
    global_forward_hooks,
    global_forward_pre_hooks,
    is_any_autocast_enabled,
    len_torch_function_stack,
    set_cudnn_enabled,
    set_mkldnn_enabled,
)

_CUDA_MATMUL = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")
_LAST_BITS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def autocasting() -> bool:
    return bool(is_any_autocast_enabled())


def current() -> tuple[Any, ...]:
    """Cheap enough for every block call."""
    return (
        is_any_autocast_enabled()
        and [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES],
        torch.get_default_dtype(),
        get_fp32_precision_getter("cuda", "matmul"),
        get_deterministic_algorithms(),
        get_mkldnn_enabled(),
        get_cudnn_enabled(),
        get_flash_sdp_enabled(),
        get_mem_efficient_sdp_enabled(),
        get_cudnn_sdp_enabled(),
        get_math_sdp_enabled(),
        get_sdp_priority_order(),
        len(global_forward_hooks) + len(global_forward_pre_hooks),
        len_torch_function_stack() and function_modes(),
    )


def contexts() -> tuple[Any, ...]:
    """What a block's code commonly sets around a call: autocast and the attention kernels, and then all the rest."""
    autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _AUTOCAST_DEVICES]
    return autocast, _enabled_attention(), (*current()[1:6], function_modes())


@contextmanager
def entered(wanted: tuple[Any, ...] | None) -> Iterator[None]:
    """For what `contexts` gave, if anything."""
    with ExitStack() as stack:
        if wanted:
            autocast, attention, _ = contexts()
            for setting in (each for each in wanted[0] if each not in autocast):
                stack.enter_context(torch.autocast(*setting))
            if wanted[1] != attention:
                kernels = list(map(torch.nn.attention.SDPBackend, wanted[1]))
                stack.enter_context(torch.nn.attention.sdpa_kernel(kernels, set_priority=True))
        yield


def function_modes() -> list[Any]:
    """The class of each active mode, or the device where it only sets the default one."""
    modes = (mode for mode in get_current_function_mode_stack() if not getattr(mode, "is_kilns", False))
    return [mode.device if type(mode) is DeviceContext else type(mode) for mode in modes]


def global_hooks() -> bool:
    return bool(global_forward_hooks or global_forward_pre_hooks)


def float32_last_bit(device: torch.device, convolves: bool) -> float:
    """Of the operands of float32 products, where torch may round them. cuDNN's convolutions do by default."""
    library, kinds = "mkldnn" if device.type == "cpu" else "cuda", ("matmul", "conv")[: 1 + convolves]
    return max(_LAST_BITS.get(get_fp32_precision_getter(library, kind), 0.0) for kind in kinds)


def has_cpus_scalars(device: torch.device) -> bool:
    """Beside half precision, a CPU rounds a term first and no factor. A GPU rounds only a tensor of its own."""
    return device.type == "cpu"


def for_compiler(device: torch.device) -> tuple[tuple[str, Any], ...]:
    """The settings that travel with a program, because the worker cannot see the server's."""
    settings: dict[str, Any] = {
        "default_dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if device.type == "cpu":
        settings["onednn"] = get_mkldnn_enabled()
    else:
        settings["fp32_matmul"] = get_fp32_precision_getter("cuda", "matmul")
        settings["cudnn"] = get_cudnn_enabled()
        settings["half_math_attention"] = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
        settings |= {name: getattr(torch.backends.cuda.matmul, name) for name in _CUDA_MATMUL}
    return tuple(settings.items())


def adopt(flags: tuple[tuple[str, Any], ...]) -> None:
    """For the worker alone: these are process-wide."""
    settings = dict(flags)
    torch.set_default_dtype(settings["default_dtype"])
    torch.use_deterministic_algorithms(settings["deterministic"], warn_only=True)
    set_mkldnn_enabled(settings.get("onednn", True))
    if "fp32_matmul" in settings:
        # The older switch keeps both of torch's records of this setting in step; Inductor reads either.
        torch.backends.cuda.matmul.allow_tf32 = settings["fp32_matmul"] == "tf32"
        set_cudnn_enabled(settings["cudnn"])
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(settings["half_math_attention"])
        for name in _CUDA_MATMUL:
            setattr(torch.backends.cuda.matmul, name, settings[name])


def attention_backends(device: torch.device) -> tuple[int, ...] | None:
    """The values of the `SDPBackend`s that are enabled now, in the order in which torch would try them on a GPU."""
    return None if device.type == "cpu" else _enabled_attention()


def _enabled_attention() -> tuple[int, ...]:
    backend = torch.nn.attention.SDPBackend
    enabled = {
        int(backend.FLASH_ATTENTION): get_flash_sdp_enabled(),
        int(backend.EFFICIENT_ATTENTION): get_mem_efficient_sdp_enabled(),
        int(backend.CUDNN_ATTENTION): get_cudnn_sdp_enabled(),
        int(backend.MATH): get_math_sdp_enabled(),
        int(backend.OVERRIDEABLE): get_overrideable_sdp_enabled(),
    }
    return tuple(value for value in get_sdp_priority_order() if enabled.get(value))
