"""Checks each input of a node against its declaration. The host checks no object, and nothing that comes over a link.

Objects are known by what they can do and never by their class, because packs bring classes of their own.
"""

import inspect
import numbers
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from comfy_api.latest import io

from ..engine.errors import KilnError


def _has(value: Any, *names: str) -> bool:
    return any(hasattr(value, name) for name in names)


def _is_clip(value: Any) -> bool:
    return _has(value, "tokenize", "encode_from_tokens", "cond_stage_model")


def _is_vae(value: Any) -> bool:
    # Text and text encoders can encode and decode too.
    is_other = isinstance(value, str | bytes | bytearray) or _is_clip(value)
    return _has(value, "decode", "encode", "first_stage_model") and not is_other


def _is_latent(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    samples, ratio = value.get("samples"), value.get("downscale_ratio_spacial")
    has_samples = _has(samples, "unbind") and len(samples.shape) > 1 and 0 not in samples.shape  # type: ignore[union-attr]
    return has_samples and (ratio is None or (isinstance(ratio, int | float) and 0 < ratio < 1e4))


def _is_conditioning(value: Any) -> bool:
    def is_entry(entry: Any) -> bool:
        is_pair = isinstance(entry, list | tuple) and len(entry) > 1
        return is_pair and isinstance(entry[1], dict) and not isinstance(entry[0], str | numbers.Number)

    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_entry, value))


class _Kind(NamedTuple):
    noun: str
    fits: Callable[[Any], bool]
    remedy: str


_OBJECTS = {
    "MODEL": _Kind(
        "a diffusion model",
        lambda value: _has(value, "clone") and _has(value, "model", "add_wrapper_with_key"),
        "Connect a diffusion model, such as the MODEL of a checkpoint loader.",
    ),
    "CLIP": _Kind(
        "a text encoder", _is_clip, "Connect a text encoder. If the checkpoint has none, load one with Load CLIP."
    ),
    "VAE": _Kind("a VAE", _is_vae, "Connect a VAE. If the checkpoint has none, load one with Load VAE."),
    "CONTROL_NET": _Kind(
        "a ControlNet",
        lambda value: _has(value, "get_control", "set_cond_hint", "control_model"),
        "Connect a ControlNet from its loader.",
    ),
    "LATENT": _Kind("a latent", _is_latent, "Connect a latent that has samples, such as Empty Latent Image's."),
    "CONDITIONING": _Kind("conditioning", _is_conditioning, "Connect an encoded prompt, such as CLIP Text Encode's."),
}


def _described(value: Any) -> str:
    if value is None:
        return "nothing (null)"
    if isinstance(value, int) and value.bit_length() > 64:
        return "a huge number"
    if isinstance(value, str | int | float):
        return reprlib.repr(value)
    return next(
        (kind.noun for kind in _OBJECTS.values() if kind.fits(value)), f"a value of type {type(value).__name__}"
    )


def _problem(declared: Any, value: Any, has_own_check: bool) -> str | None:
    kind = declared.get_io_type()
    if kind in _OBJECTS:
        # A loader gives None for a part that its checkpoint lacks, and some packs an empty list for no negative prompt.
        is_absent = value is None or (kind == "CONDITIONING" and isinstance(value, list) and not value)
        fits, remedy = (declared.optional and is_absent) or _OBJECTS[kind].fits(value), _OBJECTS[kind].remedy
    elif kind == "INT":
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        fits = is_number and declared.min <= value <= declared.max and value == int(value)
        remedy = f"Give a whole number from {declared.min} to {declared.max}."
    elif kind == "STRING":
        fits, remedy = isinstance(value, str), f"Give text, such as {declared.default!r}."
    elif kind == "COMBO" and has_own_check:
        # The front end sends null for a list that is empty.
        fits, remedy = isinstance(value, str | None), "Choose a name from the list."
    elif kind == "COMBO":
        fits = isinstance(value, str) and value in declared.options
        remedy = f"Choose one of: {', '.join(declared.options)}."
        if isinstance(value, str) and not fits:
            return f"Kiln has no {declared.id} {_described(value)}. {remedy}"
    else:
        return None
    return None if fits else f"it got {_described(value)}. {remedy}"


def refusal(node: type[io.ComfyNode], name: str, problem: str) -> KilnError:
    return KilnError(f"{node.define_schema().display_name} cannot use its input `{name}`: {problem}")


def _checked_values(node: type[io.ComfyNode], inputs: dict[str, Any]) -> dict[str, Any]:
    declarations = {declared.id: declared for declared in node.define_schema().inputs}
    # The host's rule: `validate_inputs` stands in for the list of choices of the inputs that it names.
    own = inspect.getfullargspec(node.validate_inputs).args
    for name, value in inputs.items():
        if (declared := declarations.get(name)) is None:
            raise refusal(node, name, f"it has no such input. Its inputs are: {', '.join(declarations)}.")
        if problem := _problem(declared, value, name in own):
            raise refusal(node, name, problem)
        is_text = declared.get_io_type() == "STRING"
        if is_text and name in own and (verdict := node.validate_inputs(**{name: value})) is not True:
            raise refusal(node, name, verdict)
    return {name: int(value) if declarations[name].get_io_type() == "INT" else value for name, value in inputs.items()}


def checked(node: type[io.ComfyNode]) -> type[io.ComfyNode]:
    """The node, with its inputs checked before it runs."""

    def execute(cls: type[io.ComfyNode], **inputs: Any) -> io.NodeOutput:
        return node.execute.__func__(cls, **_checked_values(node, inputs))

    return type(node.__name__, (node,), {"execute": classmethod(execute)})
