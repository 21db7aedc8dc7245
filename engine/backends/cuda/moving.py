"""Moves a graph's code from the card that built it to an equal one."""

import io
import pickle
import re
from typing import Any

import torch

# The key of a graph's code for the index of the card that built it. That of the first card is left out.
BUILT_ON = "card"
# What stands before a card's index in Inductor's code.
_NAMING = r"""_DeviceGuard\(|set_device\(|get_raw_stream\(|\bdevice\(type='\w+', index=|['"](?:cuda|xpu):"""


def moved_code(code: dict[str, Any], card: torch.device) -> dict[str, Any]:
    """Its kernels are moved as they are unpickled, by `move_kernel`."""
    if (source := code.get(BUILT_ON, 0)) == card.index:
        return code
    wrapper = re.sub(rf"({_NAMING}){source}\b", rf"\g<1>{card.index}", code["wrapper"])
    constants = _Constants(code["constants"], {f"{card.type}:{source}": str(card)}).load()
    return code | {"wrapper": wrapper, "constants": pickle.dumps(constants)}


def move_kernel(kernel: Any, source: int, target: int) -> None:
    """Inductor's object for it, before it has launchers."""
    if kernel.device_props.index == source:
        kernel.device_props = kernel.device_props._replace(index=target)
        for meta in (kernel.triton_meta, *(result.compile_meta for result in kernel.compile_results)):
            meta["device"] = target


class _Constants(pickle.Unpickler):
    """A plain one would put each tensor on the card that it was pickled on, which this machine may lack."""

    def __init__(self, pickled: bytes, places: dict[str, str]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._places = places

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda stored: torch.load(io.BytesIO(stored), self._places, weights_only=False)
        return super().find_class(module, name)
