"""Puts Kiln on a ModelPatcher. It adds three wrappers and leaves nothing on the model, which clones share."""

from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...runtime.engine import Setup
from ...runtime.run import Run
from . import advice, block_room, room, scopes
from .display import Display
from .host import HOST

_KEY = "kiln"
NOT_A_MODEL = "holds no diffusion model that takes ComfyUI's patches"


def start_run(root: torch.nn.Module, setup: Setup, display: Display) -> Run:
    room.watch()
    scopes.watch()
    setup.engine.stats.advisers[HOST.name] = advice.remedy
    run = Run(HOST, root, setup, display.progress)
    run.measuring.times_host = display.collect is None
    return run


class ModelWrapper:
    def __init__(self, setup: Setup, display: Display) -> None:
        self.setup = setup
        self.display = display
        # One run for each model while a sampler is at work: with several GPUs there is a copy on each.
        self._runs: dict[torch.nn.Module, Run] | None = None

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._runs is not None:
            return executor(*args, **kwargs)
        self._runs, is_finished = {}, False
        try:
            result = executor(*args, **kwargs)
            is_finished = True
            return result
        finally:
            runs, self._runs = self._runs, None
            for root, run in runs.items():
                self.display.finish(type(root).__name__, run, is_finished)

    def apply_model(self, executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        root, runs = model.diffusion_model, {} if self._runs is None else self._runs
        if root not in runs:
            runs.setdefault(root, start_run(root, self.setup, self.display))
            # The stock node swaps its compiled modules in for the length of each call.
            if any(getattr(each, "__name__", "") == "apply_torch_compile_wrapper" for each in executor.wrappers):
                runs[root].step_aside()
        with runs[root].step(resolution_of(x.shape, pixels_per_latent(model)), x.device):
            return executor(x, *args, **kwargs)


def pixels_per_latent(model: Any) -> int:
    return int(getattr(model.latent_format, "spacial_downscale_ratio", 8))


def resolution_of(shape: torch.Size, scale: int) -> str:
    """Width by height in pixels, and latent frames for a video. Audio and packed latents give their length."""
    if len(shape) < 4:
        return f"length {shape[-1]}"
    frames = f", {shape[2]} latent frames" if len(shape) == 5 and shape[2] > 1 else ""
    return f"{shape[-1] * scale}x{shape[-2] * scale}{frames}"


def can_patch(patcher: Any) -> bool:
    root = getattr(getattr(patcher, "model", None), "diffusion_model", None)
    return isinstance(root, torch.nn.Module) and hasattr(patcher, "add_wrapper_with_key")


def patch(patcher: Any, setup: Setup, display: Display) -> Any:
    """Patches in place, replacing an earlier Kiln patch, and returns the patcher."""
    wrapper = ModelWrapper(setup, display)
    unpatch(patcher)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, wrapper.sample)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, _KEY, block_room.prepare_sampling)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, wrapper.apply_model)
    return patcher


def unpatch(patcher: Any) -> Any:
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.PREPARE_SAMPLING, WrappersMP.APPLY_MODEL):
        patcher.remove_wrappers_with_key(kind, _KEY)
    return patcher


def wrapper_of(patcher: Any) -> ModelWrapper | None:
    found = patcher.get_wrappers(WrappersMP.APPLY_MODEL, _KEY)
    return found[-1].__self__ if found else None
