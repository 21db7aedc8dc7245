"""Compiled views of a VAE, a text encoder and a ControlNet.

Each is a shallow copy that shares the weights, of a subclass that opens a run around the host's own methods. The
object that was given stays as it was for the workflow's other branches.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import KilnError
from ...runtime.engine import Setup
from ...runtime.run import Run
from . import room, scopes
from .display import Display
from .host import HOST
from .model import resolution_of


@dataclass
class _Request:
    setup: Setup
    display: Display
    active: bool = False

    def start(self, root: torch.nn.Module) -> Run:
        room.watch()
        scopes.watch()
        return Run(HOST, root, self.setup, self.display.progress)

    @contextmanager
    def running(self, root: torch.nn.Module, resolution: str, device: torch.device) -> Iterator[None]:
        """The host's methods call each other, and only the outermost makes a run."""
        if self.active:
            yield
            return
        run = self.start(root)
        self.active = True
        try:
            with run.step(resolution, device):
                yield
        finally:
            self.active = False
            self.display.finish(type(root).__name__, run)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {})


def _adopt(mixin: type, target: Any, request: _Request) -> Any:
    target.__class__ = _subclass(mixin, target.__class__)
    target.kiln = _Request(request.setup, request.display)
    return target


def _vae_method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = next((value for value in (*args, *kwargs.values()) if hasattr(value, "shape")), None)
        shape = "x".join(map(str, given.shape[1:])) if given is not None else ""
        with self.kiln.running(self.first_stage_model, f"{name} {shape}", self.device):
            return getattr(super(_CompiledVAE, self), name)(*args, **kwargs)

    return method


class _CompiledVAE:
    decode = _vae_method("decode")
    encode = _vae_method("encode")
    decode_tiled = _vae_method("decode_tiled")
    encode_tiled = _vae_method("encode_tiled")


def _clip_method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.kiln.running(self.cond_stage_model, "text", self.patcher.load_device):
            return getattr(super(_CompiledCLIP, self), name)(*args, **kwargs)

    return method


class _CompiledCLIP:
    encode_from_tokens = _clip_method("encode_from_tokens")
    encode_from_tokens_scheduled = _clip_method("encode_from_tokens_scheduled")

    def clone(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A LoRA loader after Compile CLIP clones it.
        return _adopt(_CompiledCLIP, super().clone(*args, **kwargs), self.kiln)  # type: ignore[misc]


class _ControlCall:
    """Stands as `control_model` during `get_control`, which also runs the earlier ControlNets of a chain."""

    def __init__(self, model: torch.nn.Module, run: Run, noisy: torch.Tensor, scale: int) -> None:
        self._model, self._run = model, run
        self._step = resolution_of(noisy.shape, scale), noisy.device, noisy.shape

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._run.step(*self._step):
            return self._model(*args, **kwargs)


class _CompiledControlNet:
    kiln_run: Run | None = None

    def copy(self: Any) -> Any:
        return _adopt(_CompiledControlNet, super().copy(), self.kiln)  # type: ignore[misc]

    def get_control(self: Any, x_noisy: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        model = self.control_model
        self.kiln_run = self.kiln_run or self.kiln.start(model)
        scale = getattr(self.latent_format, "spacial_downscale_ratio", 8)
        self.control_model = _ControlCall(model, self.kiln_run, x_noisy, scale)
        try:
            return super().get_control(x_noisy, *args, **kwargs)  # type: ignore[misc]
        finally:
            self.control_model = model

    def pre_run(self: Any, *args: Any, **kwargs: Any) -> None:
        # The host skips `cleanup` when sampling fails.
        self.kiln_run = None
        super().pre_run(*args, **kwargs)  # type: ignore[misc]

    def cleanup(self: Any) -> None:
        run, self.kiln_run = self.kiln_run, None
        if run:
            self.kiln.display.finish("ControlNet", run)
        super().cleanup()  # type: ignore[misc]


def compile_vae(vae: Any, setup: Setup, display: Display) -> Any:
    vae.throw_exception_if_invalid()
    return _adopt(_CompiledVAE, copy.copy(vae), _Request(setup, display))


def compile_clip(clip: Any, setup: Setup, display: Display) -> Any:
    if clip is None:
        raise KilnError("Compile CLIP got no text encoder. This checkpoint has none, so load one with a CLIP loader.")
    return _adopt(_CompiledCLIP, clip.clone(), _Request(setup, display))


def compile_control_net(control_net: Any, setup: Setup, display: Display) -> Any:
    import comfy.controlnet

    if not isinstance(control_net, comfy.controlnet.ControlNet):
        display.show(f"Left as it is: a {type(control_net).__name__} does not run at every step as a ControlNet does.")
        return control_net
    compiled = _adopt(_CompiledControlNet, control_net.copy(), _Request(setup, display))
    compiled.set_previous_controlnet(control_net.previous_controlnet)
    return compiled


def root_of(part: Any) -> torch.nn.Module | None:
    """The torch module behind a MODEL, VAE, CLIP or CONTROL_NET. A ControlLora has one only while it runs."""
    model = getattr(part, "model", None)
    candidates = [getattr(model, "diffusion_model", None)]
    candidates += [getattr(part, name, None) for name in ("first_stage_model", "cond_stage_model", "control_model")]
    return next((candidate for candidate in candidates if isinstance(candidate, torch.nn.Module)), None)
