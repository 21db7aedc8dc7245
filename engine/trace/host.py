"""What the engine asks of the program that runs the model. These defaults suit plain torch modules."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch


class Cast(NamedTuple):
    """One request by a layer for its weights, as the host's cast path takes it."""

    layer: Any
    arguments: dict[str, Any]


class Onload(NamedTuple):
    """How a layer's own `forward` finds things, inside the one that has replaced it."""

    # Its tensors, which `gather` gives for `{"names": names}`.
    names: tuple[str, ...]
    # Where its arguments have been sent.
    device: torch.device | None
    # Its attributes that have other values.
    settings: tuple[tuple[str, Any], ...]


class Substitute(NamedTuple):
    """For the length of a trace or a check, `holder.name` is `function` on that thread."""

    holder: Any
    name: str
    function: Callable[..., Any]
    # Whether earlier graph files were traced without it.
    is_newer: bool = False


# Called with a layer's proxy and the arguments of a cast; returns proxies for what `Host.gather` will give.
RecordCast = Callable[[Any, dict[str, Any]], tuple[Any, ...]]
# For each cast.
Weights = list[tuple[Any, ...]]
# By layer.
Buffers = MutableMapping[Any, Any]


class Host:
    # As `reasons.py` knows it.
    name = "torch"
    # The keys, in any dict of options, whose values only say which block is being called.
    labels: frozenset[str] = frozenset()

    def unsupported(self, root: torch.nn.Module, device: torch.device) -> str | None:
        """Why this model has to be left to the host altogether. Asked before a run touches anything."""
        return None

    def begin_step(self) -> None:
        """On the thread that is about to call the model."""

    def outside_scopes(self) -> AbstractContextManager[bool]:
        """For Kiln's own work in the middle of a block call, where a host may plan or watch each allocation.

        Gives whether the host does. What is allocated inside must then not be handed to it.
        """
        return nullcontext(False)

    def spare_memory(self, device: torch.device) -> float:
        """The bytes of a CUDA device that Kiln can take without pushing out anything of the host's."""
        return torch.cuda.mem_get_info(device)[0]

    def without_evictions(self) -> AbstractContextManager[None]:
        """Inside, an allocation neither makes the host move weights nor wait for the device."""
        return nullcontext()

    def recover(self, module: torch.nn.Module) -> None:
        """The host's code has raised inside this module. Takes away what it left half done."""

    def check_cancel(self) -> None:
        """Raises if the user has cancelled."""

    def is_busy(self) -> bool:
        """Whether it has a job in hand that may need the device's memory. Any thread may ask."""
        return False

    def makes_room_for_workers(self) -> bool:
        """Whether, when it is next idle, it frees memory for the builds that have found none."""
        return False

    def is_cancelling(self) -> bool:
        """Whether `check_cancel` would raise. Any thread may ask, and nothing changes."""
        return False

    def is_cancel(self, error: BaseException) -> bool:
        return False

    def substitutes(self, record_cast: RecordCast) -> list[Substitute]:
        return []

    def low_memory_substitutes(self) -> list[Substitute]:
        """For verifying: the host's own arithmetic in smaller pieces, so that the check does not set the peak."""
        return []

    def untraceable(self) -> list[Callable[..., Any]]:
        """Functions that must not run on fake tensors, even if a block reaches them past their substitutes."""
        return []

    def onload(self, layer: Any) -> Onload | None:
        """For a layer whose replaced `forward` only brings it into shape for the length of a call."""
        return None

    def open_operator(self, operator: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
        """A custom operator's equivalent in plain torch operators, where fusing those is faster."""
        return None

    def are_idle(self, hooks: dict[int, Callable[..., Any]]) -> bool:
        """Whether a module's hooks would do nothing in the call at hand. This is asked again on every call."""
        return False

    def keeps_writing_to(self, layer: Any) -> bool:
        """Whether the host sets attributes of this object at every call. Its reads are then repeated, not watched."""
        return False

    def holds_strengths(self, layer: Any, name: Any) -> bool:
        """Whether the floats in a layer's dict of this name are inputs, which `gather` gives for a key and a device."""
        return False

    def adapter_names(self, layer: Any) -> tuple[str, ...]:
        """Of a layer's active LoRAs, if its `forward` uses them for nothing but keys into its own tables."""
        return ()

    def is_factor(self, holder: Any, name: Any) -> bool:
        """Whether the numbers in this attribute only scale floats, so that a whole one too can be an input."""
        return False

    def gather(self, casts: Sequence[Cast]) -> AbstractContextManager[Weights]:
        """The weights for each cast, all valid together until the context ends. Raises GatherError."""
        raise NotImplementedError("this host records no casts")

    def gather_in_place(self, casts: Sequence[Cast], buffers: Buffers) -> AbstractContextManager[Weights | None]:
        """As `gather`, at the same addresses each time. It gives None if a weight would have to be sent or converted.

        A host may convert small ones, at each call, into memory that it keeps in `buffers`.
        """
        return nullcontext(None if casts else [])

    def allow_repeats(self, casts: Sequence[Cast]) -> None:
        """The host's own block is about to run an extra time, which must not use up what was staged for this call."""

    def weight_mode(self, casts: Sequence[Cast]) -> str:
        """A graph is verified again whenever its weights reach it in a way with a new name."""
        return "resident"
