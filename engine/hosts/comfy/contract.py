"""All that Kiln relies on in ComfyUI, by the feature that needs it. A feature is checked before each use.

No version is refused for being new. This imports nothing of the host's until it is asked.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

_ABSENT = object()


class Feature(NamedTuple):
    """A name is `module:attribute.attribute`."""

    # What happens without it.
    otherwise: str
    # Each name, with None or with the way in which Kiln calls it. `a, b=` passes `a` by position and `b` by keyword,
    # `&` joins ways that must all fit, and `|` ways of which one must.
    uses: Mapping[str, str | None]
    # For attributes that only objects have: a probe that gives those which it finds, and the ones that Kiln needs.
    probes: Mapping[Callable[[], set[str]], str] = {}
    # Parts that later hosts added. Each counts if the host has any of the names before it.
    later: tuple[tuple[str, "Feature"], ...] = ()


@functools.cache
def _asked_of_a_layer() -> set[str]:
    """By the host's cast, on the CPU."""
    import torch

    asked, norm = set(), find(f"{_OPS}:manual_cast.LayerNorm")

    def note(layer: Any, name: str) -> Any:
        asked.add(name)
        return norm.__getattribute__(layer, name)

    layer = type("Layer", (norm,), {"__getattribute__": note})(1, device="cpu", dtype=torch.float32)
    asked.clear()
    find(f"{_OPS}:cast_bias_weight")(layer, dtype=torch.float32, device=torch.device("cpu"))
    return asked


@functools.cache
def _of_a_patcher() -> set[str]:
    import torch

    cpu = torch.device("cpu")
    return set(dir(find(_PATCHER)(torch.nn.Module(), cpu, cpu)))


@functools.cache
def _of_a_lora() -> set[str]:
    return set(dir(find("comfy.model_patcher:LowVramPatch")("", {})))


_OPS, _MANAGEMENT, _PREFETCH = "comfy.ops", "comfy.model_management", "comfy.model_prefetch"
_PATCHER, _ATTENTION = "comfy.model_patcher:ModelPatcher", "comfy.ldm.modules.attention"

BLOCKS = Feature(
    "models run without Kiln",
    {
        f"{_OPS}:cast_bias_weight": "s, input, dtype, device, bias_dtype, offloadable"
        " & s, dtype=, device=, bias_dtype=, offloadable=",
        f"{_OPS}:uncast_bias_weight": "s, weight, bias, offload_stream",
        f"{_OPS}:run_every_op": "",
        f"{_MANAGEMENT}:throw_exception_if_processing_interrupted": "",
        f"{_MANAGEMENT}:processing_interrupted": "",
        f"{_MANAGEMENT}:InterruptProcessingException": None,
        f"{_MANAGEMENT}:get_free_memory": "dev",
        f"{_MANAGEMENT}:is_device_cpu": "device",
        f"{_MANAGEMENT}:NUM_STREAMS": None,
        f"{_MANAGEMENT}:STREAMS": None,
        f"{_MANAGEMENT}:get_offload_stream": "device",
        f"{_MANAGEMENT}:sync_stream": "device, stream",
        f"{_MANAGEMENT}:current_stream": "device",
        f"{_MANAGEMENT}:device_supports_non_blocking": "device",
        f"{_MANAGEMENT}:cast_to": "weight, dtype, device, non_blocking=, stream=",
        f"{_MANAGEMENT}:extra_reserved_memory": "",
        "comfy.memory_management:aimdo_enabled": None,
        "comfy.quant_ops:QuantizedTensor": None,
        "comfy.cli_args:args.cuda_malloc": None,
        _ATTENTION: None,
        "comfy.ldm.modules.diffusionmodules.model": None,
    },
    {_asked_of_a_layer: "_v weight_function bias_function"},
)

CLEAN_UP_LAYERS = "comfy_modules"
_SCOPES = Feature(
    "",
    {
        f"{_PREFETCH}:pause_malloc_graph": "",
        f"{_PREFETCH}:malloc_graph_begin": None,
        f"{_PREFETCH}:malloc_graph_end": None,
        "comfy_aimdo.malloc_graph:MallocGraph.pause": "self",
        "comfy_aimdo.malloc_graph:MallocGraph.resume": "self",
    },
)
DYNAMIC_VRAM = Feature(
    "models under dynamic VRAM run without Kiln",
    {
        "comfy_aimdo.model_vbar:vbar_fault": "alloc",
        "comfy_aimdo.model_vbar:vbar_signature_compare": "a, b",
        "comfy_aimdo.model_vbar:vbar_unpin": "alloc",
        f"{_OPS}:cast_modules_with_vbar": "comfy_modules, dtype, device, bias_dtype, non_blocking",
        f"{_PREFETCH}:cleanup_prefetched_modules": f"{CLEAN_UP_LAYERS} | module, comfy_modules",
        f"{_PREFETCH}:PREFETCH_QUEUES": None,
        f"{_PREFETCH}:make_prefetch_queue": None,
        f"{_PREFETCH}:prefetch_queue_pop": None,
        f"{_MANAGEMENT}:loaded_models": "",
        "comfy.model_patcher:ModelPatcherDynamic.partially_unload_ram": "self, ram_to_unload",
    },
    {_of_a_lora: "prepared_patches"},
    (
        (f"{_PREFETCH}:malloc_graph_begin {_PREFETCH}:MALLOC_GRAPHS", _SCOPES),
        (f"{_PREFETCH}:pause_malloc_graph", Feature("", {f"{_PREFETCH}:pause_malloc_graph": ""})),
    ),
)

MODEL = Feature(
    "diffusion models run without Kiln",
    {
        f"{_PATCHER}.clone": "self",
        f"{_PATCHER}.add_wrapper_with_key": "self, wrapper_type, key, wrapper",
        f"{_PATCHER}.remove_wrappers_with_key": "self, wrapper_type, key",
        f"{_PATCHER}.get_wrappers": "self, wrapper_type, key",
        "comfy.patcher_extension:WrappersMP.OUTER_SAMPLE": None,
        "comfy.patcher_extension:WrappersMP.PREPARE_SAMPLING": None,
        "comfy.patcher_extension:WrappersMP.APPLY_MODEL": None,
        f"{_PATCHER}.add_callback_with_key": "self, call_type, key, callback",
        f"{_PATCHER}.remove_callbacks_with_key": "self, call_type, key",
        "comfy.patcher_extension:CallbacksMP.ON_PRE_RUN": None,
        "comfy.patcher_extension:CallbacksMP.ON_CLEANUP": None,
    },
    {_of_a_patcher: "load_device"},
)

SWITCH = Feature(
    "only models with a compile node use Kiln",
    {
        f"{_PATCHER}.pre_run": "self",
        f"{_PATCHER}.cleanup": "self",
        "comfy.model_base:BaseModel.apply_model": "self, x, t, c_concat, c_crossattn, control, transformer_options",
        "comfy.sampler_helpers:prepare_sampling": "model, noise_shape, conds",
        "execution:PromptQueue.set_flag": "self, name, data",
        "execution:PromptQueue.get_flags": "self, reset=",
    },
)

_MARKS = {f"{_PATCHER}.clone": "self", f"{_PATCHER}.set_attachments": "self, key, attachment"}

VAE = Feature(
    "VAEs run without Kiln",
    {
        **{f"comfy.sd:VAE.{name}": None for name in ("decode", "encode", "decode_tiled", "encode_tiled")},
        **_MARKS,
    },
    {_of_a_patcher: "attachments"},
)

CLIP = Feature(
    "text encoders run without Kiln",
    {
        "comfy.sd:CLIP.clone": "self",
        "comfy.sd:CLIP.encode_from_tokens": None,
        "comfy.sd:CLIP.encode_from_tokens_scheduled": None,
        **_MARKS,
    },
    {_of_a_patcher: "attachments"},
)

CONTROL_NET = Feature(
    "ControlNets run without Kiln",
    {
        "comfy.controlnet:ControlNet.copy": "self",
        "comfy.controlnet:ControlNet.get_control": None,
        "comfy.controlnet:ControlBase.pre_run": None,
        "comfy.controlnet:ControlBase.cleanup": None,
        "comfy.controlnet:ControlBase.copy_to": "self, c",
        "comfy.controlnet:ControlLora": None,
        **_MARKS,
    },
    {_of_a_patcher: "attachments"},
)

ATTENTION = Feature(
    "its default attention runs outside graphs",
    {
        f"{_ATTENTION}:optimized_attention": None,
        f"{_ATTENTION}:attention_sub_quad": "query, key, value, heads, mask, attn_precision",
        f"{_ATTENTION}:attention_pytorch.__wrapped__": "q, k, v, heads, mask, attn_precision",
        f"{_ATTENTION}:get_attn_precision": "attn_precision, current_dtype",
        f"{_ATTENTION}:efficient_dot_product_attention": "query, key_t, value, query_chunk_size=",
        "comfy.ldm.modules.diffusionmodules.model:slice_attention": "q, k, v",
        "comfy.cli_args:args.use_quad_cross_attention": None,
        "comfy.cli_args:args.use_split_cross_attention": None,
    },
)

ROOM = Feature(
    "Kiln neither asks it for room nor gives memory back when it is short",
    {
        f"{_MANAGEMENT}:free_memory": "memory_required, device",
        f"{_MANAGEMENT}:get_free_memory": "dev",
        f"{_MANAGEMENT}:minimum_inference_memory": "",
        f"{_MANAGEMENT}:extra_reserved_memory": "",
        f"{_MANAGEMENT}:module_size": "module",
        f"{_PATCHER}.model_size": "self",
        f"{_PATCHER}.loaded_size": "self",
        "comfy.model_base:BaseModel.memory_required": None,
        "comfy.model_base:BaseModel.get_dtype": "self",
    },
    {_of_a_patcher: "patches object_patches weight_wrapper_patches"},
)

SAMPLING = Feature(
    "Warm Up and Benchmark do nothing",
    {
        "comfy.sample:sample": "model, noise, steps, cfg, sampler_name, scheduler, positive, negative, latent_image, "
        "disable_pbar=, seed=",
        "comfy.sample:fix_empty_latent_channels": "model, latent_image, downscale_ratio_spacial",
        f"{_MANAGEMENT}:soft_empty_cache": "",
    },
)

PROMPTS = Feature(
    "a change of workflow frees no memory",
    {
        "comfy_api.latest:ComfyAPI": "",
        "comfy_api.latest._caching:CacheProvider.on_prompt_start": "self, prompt_id",
        "comfy_api.latest._caching:CacheProvider.on_prompt_end": "self, prompt_id",
        "comfy_api.latest:ComfyAPI_latest.Caching.register_provider": "self, provider",
        "execution:PromptQueue.get_current_queue_volatile": "self",
        "execution:PromptQueue.get_tasks_remaining": "self",
        "folder_paths:supported_pt_extensions": None,
        "folder_paths:folder_names_and_paths": None,
    },
)

FILES = Feature(
    "graph files are neither saved nor loaded",
    {
        "folder_paths:models_dir": None,
        "folder_paths:folder_names_and_paths": None,
        "folder_paths:add_model_folder_path": "folder_name, full_folder_path",
        "folder_paths:get_filename_list": "folder_name",
        "folder_paths:get_folder_paths": "folder_name",
        "folder_paths:get_full_path": "folder_name, filename",
    },
)

STATUS = Feature(
    "Kiln's nodes show no text",
    {"server:PromptServer.send_sync": "self, event, data, sid", "comfy_execution.utils:get_executing_context": ""},
)

START_UP = Feature(
    "Kiln keeps its cache and key in your home folder",
    {
        "folder_paths:get_system_user_directory": "name",
        f"{_MANAGEMENT}:cpu_mode": "",
        f"{_MANAGEMENT}:mps_mode": "",
    },
)

# Without these the pack does not load, so only the doctor can tell.
NODES = Feature(
    "Kiln's nodes do not load",
    {
        "comfy_api.latest:ComfyExtension": None,
        "comfy_api.latest:io.ComfyNode.validate_inputs": None,
        "comfy_api.latest:io.Input.get_io_type": None,
        "comfy_api.latest:io.NodeOutput": "value, ui=",
        "comfy_api.latest:io.Schema": "node_id=, display_name=, category=, description=, inputs=, outputs=, hidden=",
        "comfy_api.latest:io.Hidden.unique_id": None,
        "comfy_api.latest:ui.PreviewImage": "image, cls=",
        **{
            f"comfy_api.latest:io.{kind}": None
            for kind in "AnyType Clip Combo Conditioning ControlNet Image Int Latent Model String Vae".split()
        },
    },
)

FEATURES = (
    NODES, START_UP, BLOCKS, DYNAMIC_VRAM, MODEL, VAE, CLIP, CONTROL_NET, ATTENTION, ROOM, SAMPLING, PROMPTS, FILES,
    STATUS, SWITCH,
)  # fmt: skip


def version() -> str:
    return str(find("comfyui_version:__version__", "of unknown version"))


def problem(*features: Feature) -> str | None:
    return next(iter(problems(*features)), None)


def problems(*features: Feature) -> list[str]:
    """For each feature that the host has changed: what has changed, and what follows from it."""
    changes = ((next(_changes(feature), None), feature.otherwise) for feature in features)
    return [
        f"ComfyUI {version()}, or a node pack, {change}, so {otherwise}. Update Kiln."
        for change, otherwise in changes
        if change
    ]


def _changes(feature: Feature) -> Iterator[str]:
    for name, ways in feature.uses.items():
        value, dotted = find(name, _ABSENT), name.replace(":", ".")
        if value is _ABSENT:
            yield f"has removed {dotted}"
        elif ways is not None and not fits(value, ways):
            yield f"has changed the parameters of {dotted}"
    for probe, names in feature.probes.items():
        # A probe that fails shows nothing. Verification still holds each graph against the host.
        with suppress(Exception):
            yield from (f"no longer has the attribute {name}" for name in names.split() if name not in probe())
    for names, part in feature.later:
        if any(find(name, _ABSENT) is not _ABSENT for name in names.split()):
            yield from _changes(part)


def find(name: str, default: Any = None) -> Any:
    module, _, attributes = name.partition(":")
    try:
        return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        return default


def fits(function: Any, ways: str) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return callable(function)
    return any(all(_binds(signature, way) for way in choice.split("&")) for choice in ways.split("|"))


def _binds(signature: inspect.Signature, way: str) -> bool:
    """A parameter that is passed by position may have another name now, but not the name of another one."""
    arguments = re.findall(r"\w+=?", way)
    by_position, known = [name for name in arguments if not name.endswith("=")], list(signature.parameters)
    try:
        signature.bind(*by_position, **{name[:-1]: None for name in arguments if name.endswith("=")})
    except TypeError:
        return False
    return all(known.index(name) == place for place, name in enumerate(by_position) if name in known)
