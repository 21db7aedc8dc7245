"""Every private name of torch that Kiln uses. Each is looked up on first use, and the self-test looks up all."""

import pkgutil
from collections.abc import Iterator
from typing import Any

# By module. Kiln's name for one is its last part, without the underscore.
_COMMON = {
    "torch": "_assert_async _foreach_copy_ _int_mm Tensor._make_subclass",
    "torch._C": "_DisableAutocast _DisableTorchDispatch DisableTorchFunction _EnableTorchFunction _VariableFunctions "
    "_is_torch_function_enabled _is_any_autocast_enabled _len_torch_dispatch_stack _len_torch_function_stack "
    "_pop_torch_dispatch_stack _pop_torch_function_stack _get_fp32_precision_getter _get_deterministic_algorithms "
    "_get_mkldnn_enabled _set_mkldnn_enabled _get_cudnn_enabled _set_cudnn_enabled _get_flash_sdp_enabled "
    "_get_mem_efficient_sdp_enabled _get_cudnn_sdp_enabled _get_math_sdp_enabled _get_overrideable_sdp_enabled "
    "_get_sdp_priority_order",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy get_eval_frame_callback",
    "torch._C._dynamo.guards": "TensorGuards dict_version",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo.source": "ConstantSource",
    "torch._guards": "TracingContext tracing",
    "torch._higher_order_ops.effects": "_get_effect",
    "torch._inductor": "config standalone_compile",
    "torch._inductor.codegen.cpp": "CppKernel",
    "torch._inductor.codegen.wrapper": "PythonWrapperCodegen",
    "torch._inductor.fx_passes.joint_graph": "patterns pointless_convert",
    "torch._inductor.graph": "GraphLowering",
    "torch._inductor.utils": "fresh_cache",
    "torch._inductor.virtualized": "V",
    "torch._library.custom_ops": "OPDEFS",
    "torch._ops": "OperatorBase OpOverload OpOverloadPacket",
    "torch._subclasses.fake_tensor": "FakeTensor FakeTensorMode DataDependentOutputException "
    "DynamicOutputShapeException",
    "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
    "torch.overrides": "_get_current_function_mode _get_current_function_mode_stack _pop_mode_temporarily",
    "torch.utils._contextlib": "_DecoratorContextManager",
    "torch.utils._device": "DeviceContext",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes _get_current_dispatch_mode_stack",
    "torch.utils._pytree": "tree_leaves tree_map tree_map_only",
}
_BY_DEVICE = {
    "cpu": {
        "torch._C": "DispatchKey DispatchKeySet",
        "torch.cpu": "_is_avx512_bf16_supported _is_amx_tile_supported",
        "torch._inductor": "codecache",
        "torch._inductor.codecache": "CppCodeCache CppPythonBindingsCodeCache _precompile_header",
        "torch._inductor.cpu_vec_isa": "VecISA valid_vec_isa_list",
        "torch._inductor.exc": "CppCompileError",
    },
    "cuda": {
        "torch": "_addmm_activation",
        "torch._C._nn": "gelu_",
        "torch._inductor": "CompiledArtifact",
        "torch._inductor.async_compile": "AsyncCompile",
        "torch._inductor.codecache": "PyCodeCache",
        "torch._inductor.runtime.triton_heuristics": "CachingAutotuner._precompile_config "
        "CachingAutotuner._make_launchers",
    },
}
# Builds of torch may lack these, and only a process with other ranks needs them.
_DISTRIBUTED = {
    "torch.distributed.distributed_c10d": "_world",
}
# Attributes of the objects that Kiln is handed, with a way to make one.
_OF_OBJECTS = {
    "_schema _overloadname": lambda torch: torch.ops.aten.add.Tensor,
    "_modules _parameters _buffers _call_impl _compiled_call_impl _forward_hooks _forward_pre_hooks": (
        lambda torch: torch.nn.Module()
    ),
    "_cdata": lambda torch: torch.UntypedStorage(0),
}


def _paths(*tables: dict[str, str]) -> Iterator[str]:
    return (f"{module}:{name}" for table in tables for module, names in table.items() for name in names.split())


_PATHS = {
    path.replace(":", ".").rpartition(".")[2].lstrip("_"): path
    for path in _paths(_COMMON, _DISTRIBUTED, *_BY_DEVICE.values())
}


def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        # It may be a module that its package has not imported.
        return pkgutil.resolve_name(path.replace(":", "."))


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"{name} is not listed in {__name__}")
    return globals().setdefault(name, _resolve(_PATHS[name]))


def check(device_type: str) -> None:
    """Raises if torch lacks one that this kind of device needs. It imports Inductor, which takes seconds."""
    import torch

    for path in _paths(_COMMON, _BY_DEVICE[device_type], _DISTRIBUTED if torch.distributed.is_available() else {}):
        _resolve(path)
    for names, make in _OF_OBJECTS.items():
        for name in names.split():
            getattr(make(torch), name)
