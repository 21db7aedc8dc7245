"""Puts Kiln on a ModelPatcher. It adds wrappers and callbacks, and leaves nothing on the model, which clones share."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...errors import CompileError
from ...report.stats import log
from ...runtime import boundary
from ...runtime.engine import Setup
from ...runtime.run import record_failure
from ...runtime.runner import Runner
from . import advice, block_room, model_calls, room, scopes
from .display import Display
from .host import HOST
from .model_calls import KEY
from .split_runs import SplitRun

# A call's resolution and device.
Place = tuple[str, torch.device]
NOT_A_MODEL = "holds no diffusion model that takes ComfyUI's patches"


class Runners:
    """One for each model while a sampler, a VAE or a text encoder is at work. With several GPUs each has a copy."""

    def __init__(self, setup: Setup, display: Display) -> None:
        self._setup, self._display = setup, display
        self._runs: dict[torch.nn.Module, Runner] = {}
        self._devices: dict[torch.nn.Module, torch.device] = {}
        self._failures: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._runs or self._failures)

    def step(self, root: torch.nn.Module, place: Callable[[Runner], Place], call: Callable[[], Any]) -> Any:
        """Makes a call of the model through graphs."""

        def through_graphs(call: Callable[[], Any]) -> Any:
            run = self._runs.get(root) or self._runs.setdefault(root, self._start(root))
            resolution, device = place(run)
            self._devices[root] = device
            with run.step(resolution, device):
                return call()

        def report(failure: CompileError) -> None:
            self._failures[record_failure(self._setup, HOST, type(root).__name__, failure)] = None

        return boundary.around(HOST, through_graphs, call, report)

    def _start(self, root: torch.nn.Module) -> Runner:
        room.watch()
        scopes.watch()
        self._setup.engine.stats.advisers[HOST.name] = advice.remedy
        run = Runner(HOST, root, self._setup, self._display.progress)
        run.measuring.times_host = self._display.collect is None
        return run

    def finish(self, is_finished: bool = True, name: str = "") -> None:
        display = dataclasses.replace(self._display, notes=(*self._display.notes, *self._failures))
        for root, *copies in self._models():
            run = self._runs[root]
            if copies:
                run = cast(Runner, SplitRun({self._devices[each]: self._runs[each] for each in (root, *copies)}))
                # Save Graph is given one copy, and the others' cards may be of another kind.
                states = list(map(self._setup.engine.state_of, (root, *copies)))
                for state, other in itertools.permutations(states, 2):
                    state.used = other.used | state.used
            display.finish(name or type(root).__name__, run, is_finished, id(root))
        if self._failures and not self._runs:
            log.warning("Kiln: %s", text := " ".join(self._failures))
            display.show(text)

    def _models(self) -> list[list[torch.nn.Module]]:
        """Each with its copies on other cards."""
        roots = list(self._runs)
        is_split = len(set(map(type, roots))) == 1 and len(set(self._devices.values())) == len(roots)
        return [sorted(roots, key=lambda root: str(self._devices[root]))] if is_split else [[root] for root in roots]


class ModelWrapper:
    def __init__(self, setup: Setup, display: Display) -> None:
        self.setup = setup
        self.display = display
        self._runs: Runners | None = None

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self._runs is not None:
            return executor(*args, **kwargs)
        self._runs, is_finished = Runners(self.setup, self.display), False
        try:
            result = executor(*args, **kwargs)
            is_finished = True
            return result
        finally:
            self._finish(is_finished)

    def pre_run(self, patcher: Any) -> None:
        """For a model whose wrappers the sampler does not call: a guider's second, or one that has no node."""
        model_calls.end(patcher.model)
        if self._runs is None and hasattr(type(patcher.model), "apply_model"):
            self._runs = Runners(self.setup, self.display)
            copies = getattr(patcher, "additional_models", {}).get("multigpu", ())

            def finish(is_finished: bool) -> None:
                for copy in copies:
                    model_calls.end(copy.model)
                self._finish(is_finished)

            model_calls.begin(patcher, self.apply_model, finish)
            for copy in copies:
                model_calls.begin(copy, self.apply_model)

    def _finish(self, is_finished: bool) -> None:
        runs, self._runs = self._runs, None
        if runs is not None:
            boundary.harmlessly(runs.finish, is_finished)

    def apply_model(self, executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        model, runs = executor.class_obj, Runners(self.setup, self.display) if self._runs is None else self._runs

        def place(run: Runner) -> Place:
            # The stock node and those made after it swap their compiled modules in for the length of each call.
            if any("torch_compile" in getattr(each, "__name__", "") for each in executor.wrappers):
                run.step_aside()
            return resolution_of(x.shape, pixels_per_latent(model)), x.device

        return runs.step(model.diffusion_model, place, functools.partial(executor, x, *args, **kwargs))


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
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper.sample)
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, block_room.prepare_sampling)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, wrapper.apply_model)
    patcher.add_callback_with_key(CallbacksMP.ON_PRE_RUN, KEY, wrapper.pre_run)
    patcher.add_callback_with_key(CallbacksMP.ON_CLEANUP, KEY, model_calls.cleanup)
    return patcher


def unpatch(patcher: Any) -> Any:
    for kind in (WrappersMP.OUTER_SAMPLE, WrappersMP.PREPARE_SAMPLING, WrappersMP.APPLY_MODEL):
        patcher.remove_wrappers_with_key(kind, KEY)
    for kind in (CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_CLEANUP):
        patcher.remove_callbacks_with_key(kind, KEY)
    return patcher


def wrapper_of(patcher: Any) -> ModelWrapper | None:
    found = patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY)
    return found[-1].__self__ if found else None
