"""Writes down the tensor operations of a block while it runs on fake tensors.

It runs under inference mode, where torch hands over whole operators such as `linear` before taking them apart. That
keeps tracing quick enough to repeat at every start; the worker does the rest.
"""

import enum
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from ..callouts.candidates import stack
from ..errors import Code, first_line
from ..guard.libraries import is_foreign
from ..guard.plain import is_plain
from ..guard.reads import Reads
from ..ir import execute, fakes, flags, operators
from ..ir.program import ATTENTION_BACKENDS, CALL_OUT, InputType, Op, Operand
from ..private import (
    DataDependentOutputException,
    DisableTorchFunction,
    DynamicOutputShapeException,
    EnableTorchFunction,
    FakeTensor,
    TorchDispatchMode,
    disable_current_modes,
    get_current_function_mode,
    pop_mode_temporarily,
)
from ..report.reasons import Reason
from . import strengths
from .contents import UNKNOWN, Contents
from .exchanges import LOCAL, Exchanges
from .host import Host
from .packed import Packed
from .refusal import Uncapturable
from .watcher import Watcher

aten = torch.ops.aten

_MAX_LITERAL_ELEMENTS = 4096
_LITERAL_OPS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_SLICES = (aten.slice.Tensor, aten.alias.default)
_RAW_ACCESS = frozenset(
    {"data_ptr", "untyped_storage", "storage", "storage_offset", "numpy", "__array__", "__dlpack__", "as_strided"}
)
_VALUE_ACCESS = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"})
_BOOKKEEPING = frozenset({
    "requires_grad", "is_leaf", "grad", "grad_fn", "_version", "_base", "is_inference", "is_pinned", "is_shared",
    "_is_view", "is_set_to",
})  # fmt: skip
_VALUE_REASON = "it branches on a tensor's values"
# From 3.12 on, Python rewrites all running code whenever the last hook goes or the first comes. That is slow.
# So a hook stays that does nothing, and this one is native.
_IDLE = (0).__init__ if sys.version_info >= (3, 12) else None  # type: ignore[misc]


class Input(NamedTuple):
    """A tensor that the graph is given: read from `reads` on each call, or a literal that the block's code made."""

    tensor: FakeTensor
    is_weight: bool
    reads: Reads | None = None
    read: int = -1
    literal: torch.Tensor | None = None


class Integers(enum.IntEnum):
    """Which of the integers above one that come with a call. Each includes those before it."""

    NONE = 0
    ARGUMENTS = 1
    # In tuples, slices, options and closures too.
    ALL = 2


class Varies(NamedTuple):
    """What a generic trace has symbols for, beside its tensors' sizes above one."""

    # The first size of each tensor, where that is one.
    batch: bool
    integers: Integers


class Recorder(TorchDispatchMode):
    def __init__(self, host: Host, reads: Reads, forbidden: list[Any], varies: Varies | None) -> None:
        super().__init__()
        self.host = host
        self.generic = varies is not None
        self.mode = fakes.new_mode(symbolic=self.generic)
        self._batch = fakes.new_symbol(self.mode, 2) if varies and varies.batch else None
        self.watcher = Watcher(reads, self.refuse, forbidden, self.paused)
        self.watcher.reflection.names |= {"len"} if self.generic else set()
        self.refusal: Reason | None = None
        # The function to call out to, which might get past the refusal.
        self.culprit: CodeType | None = None
        self.culprits_arguments: list[Any] = []
        self.packed, self.contents = Packed(), Contents(self)
        # The tracer sets this. It takes an operator's call, the tensors that it writes into and its result.
        self.call_operator: Callable[..., None] = lambda *call: None
        self.reshapes_in_place, self.exchanges = False, Exchanges(self)
        self.inputs: list[Input] = []
        self.ops: list[Op] = []
        # The number of each op's first result.
        self.starts = [0]
        self.written: set[int] = set()
        self.reordered_attention = False
        self._integers = varies.integers if varies else Integers.NONE
        # The least that would have given the same symbols.
        self.varied = Integers.NONE
        self._placeholders: dict[int, Input] = {}
        self._operands: dict[int, Operand] = {}
        self.values: list[FakeTensor] = []
        self._aliases: dict[int, FakeTensor] = {}
        self._owners: dict[int, FakeTensor] = {}

    def refuse(self, text: str, code: Code = Code.UNTRACEABLE, culprit: Any = None, frames: Any = None) -> NoReturn:
        """`frames` are those that an error has come through, from the innermost on."""
        candidate = self.watcher.candidates.around(frames or stack(), code)
        ending = Uncapturable(text, code, culprit or self.watcher.candidates.pack_module(frames or stack()))
        # Remembered, because a bare `except` in the model's code would swallow the exception.
        if self.refusal is None:
            self.culprits_arguments = list(candidate.f_locals.values()) if candidate else []
            self.refusal, self.culprit = ending.reason, candidate and candidate.f_code
        try:
            raise ending
        finally:
            # Its traceback holds this frame.
            del ending, candidate, frames

    @contextmanager
    def blaming(self, code: CodeType) -> Iterator[None]:
        """For work that is done for a function before it runs."""
        is_first = self.refusal is None
        try:
            yield
        except Uncapturable:
            self.culprit = code if is_first else self.culprit
            raise

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.inference_mode(), fakes.quiet(), fakes.bounded_cache(), self.mode, self, _MetadataReads(self):
            with self.watcher.watching():
                yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work on real tensors in the middle of a trace."""
        hooks = _set_hooks(_IDLE, _IDLE)
        try:
            with disable_current_modes(), DisableTorchFunction():
                yield
        finally:
            _set_hooks(*hooks)

    @staticmethod
    def unwatched(work: Callable[..., Any], *args: Any) -> Any:
        """For Kiln's own bookkeeping, which runs none of the block's code, and which the watcher only slows."""
        hooks = _set_hooks(_IDLE, _IDLE)
        try:
            return work(*args)
        finally:
            _set_hooks(*hooks)

    @contextmanager
    def left(self) -> Iterator[None]:
        """As `paused`, but tensor subclasses and other traces have their say, as they do outside."""
        is_on_top = isinstance(get_current_function_mode(), _MetadataReads)
        with self.paused(), pop_mode_temporarily() if is_on_top else nullcontext(), EnableTorchFunction():
            yield

    def is_from_dry_run(self, tensor: Any) -> bool:
        return type(tensor) is FakeTensor and tensor.fake_mode is not self.mode

    def vary(self, value: Any, needs: Integers) -> Any:
        """In a generic trace, the sizes among a call's plain values are symbols too."""
        kind = type(value)
        if self.generic and kind is torch.Size and needs is Integers.ARGUMENTS:
            return torch.Size([fakes.new_symbol(self.mode, size) if size > 1 else size for size in value])
        if needs > self._integers:
            return value
        if kind is int and value > 1:
            self.varied = max(self.varied, needs)
            return fakes.new_symbol(self.mode, value)
        if kind in (tuple, torch.Size):
            return kind([self.vary(each, Integers.ALL) for each in value])
        if kind is slice:
            return slice(self.vary(value.start, Integers.ALL), self.vary(value.stop, Integers.ALL), value.step)
        return value

    def placeholder(self, reads: Reads, index: int, is_weight: bool) -> FakeTensor:
        """A fake of a real tensor. It is guarded once it is looked at, and an input once an operator takes it."""
        real = reads.values[index]
        # A plain tensor's layout is read without the dispatcher, and `paused` would cost as much as all the rest.
        with self.paused() if self.generic or type(real) is FakeTensor else DisableTorchFunction():
            if real.layout is not torch.strided or real.is_nested or real.is_conj() or real.is_neg():
                reads.expect_tensor(index)
                self.refuse(f"{reads.path(index)} is not an ordinary dense tensor")
            layout = real.shape, real.stride()
            if self.generic and not is_weight:
                layout = fakes.generic_layout(self.mode, *layout, self._batch)
            tensor = fakes.fake(self.mode, *layout, real.dtype, real.device)
            tensor._is_param = isinstance(real, torch.nn.Parameter)  # type: ignore[attr-defined]
        return self._add_placeholder(Input(tensor, is_weight, reads, index))

    def new_fake(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        if self.generic:
            shape, strides = fakes.generic_layout(self.mode, shape, strides, self._batch)
        return fakes.fake(self.mode, shape, strides, dtype, device)

    def call_out(self, given: list[Any], written: list[Any], results: list[Any]) -> list[Any]:
        types = [[list(each.shape), list(each.stride()), each.dtype, each.device] for each in results]
        owners = [self.owner(self.packed.fake(tensor)) for tensor in written]
        self._add_op((CALL_OUT, tuple(map(self.operand, (given, owners, types))), ()), results)
        return results

    def has_called_out(self) -> bool:
        return any(name == CALL_OUT for name, *_ in self.ops)

    def is_in_patch(self) -> bool:
        return self.watcher.candidates.is_in_patch(stack())

    def number(self, value: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        with self.paused():
            return self._literal(torch.tensor(fakes.hint(value), dtype=dtype, device=device))

    def _literal(self, real: torch.Tensor) -> FakeTensor:
        """Literals are inputs, so that a new value needs no new graph."""
        tensor = fakes.fake(self.mode, real.shape, real.stride(), real.dtype, real.device)
        return self._add_placeholder(Input(tensor, True, literal=real))

    def made_elsewhere(self, kind: InputType) -> FakeTensor:
        """A result of work that a dry run has skipped."""
        return self._add_placeholder(Input(fakes.fake(self.mode, *kind), False))

    def _add_placeholder(self, placeholder: Input) -> FakeTensor:
        self._placeholders[id(placeholder.tensor)] = placeholder
        self._owners[fakes.storage_id(placeholder.tensor)] = placeholder.tensor
        return placeholder.tensor

    def device(self) -> torch.device:
        """Where the block computes at this point, which need not be where a weight is stored."""
        return (
            next((each.device for each in reversed(self.values) if each is not None), None) or self.tensors()[0].device
        )

    def source(self, tensor: torch.Tensor) -> Input | None:
        return self._placeholders.get(id(tensor))

    def owner(self, tensor: torch.Tensor) -> FakeTensor:
        """The first tensor that had this one's memory: itself, unless it is a view."""
        return self._owners[fakes.storage_id(tensor)]

    def tensors(self) -> list[FakeTensor]:
        return [*(source.tensor for source in self._placeholders.values()), *filter(torch.is_tensor, self.values)]

    def read_bookkeeping(self, tensor: torch.Tensor, name: str) -> Any:
        """What autograd and the allocator note of a tensor, which a fake does not share."""
        source = self.source(tensor)
        if source and source.reads:
            with self.paused():
                index = source.reads.read(source.read, "attr", name)
            if is_plain(value := source.reads.values[index]):
                source.reads.expect(index, value)
                return value
        elif name == "requires_grad" and id(tensor) not in self.watcher.namespaces.outside.objects:
            return False
        self.refuse(f"it reads {name} of a tensor")

    def look_at(self, tensor: Any) -> None:
        placeholder = self._placeholders.get(id(tensor))
        if placeholder and placeholder.reads:
            placeholder.reads.expect_tensor(placeholder.read)

    def operand(self, value: Any) -> Operand:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._operands:
                if id(value) not in self._placeholders:
                    self.refuse("it uses a tensor that is neither an argument nor part of the block")
                self.look_at(value)
                self._operands[id(value)] = ("in", len(self.inputs))
                self.inputs.append(self._placeholders[id(value)])
            return self._operands[id(value)]
        if isinstance(value, list | tuple):
            return ("list", *map(self.operand, value))
        if isinstance(value, torch.SymInt | torch.SymFloat):
            # Left as it is until the trace ends, when all is known about its symbols.
            return value
        if isinstance(value, torch.SymBool):
            return bool(value)
        if not is_plain(value):
            self.refuse(f"it passes a {type(value).__name__} to an operator")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.packed:
            args, kwargs = self.packed.on_fakes(args, kwargs)
        if any(kind is not FakeTensor and kind is not torch.Tensor for kind in types):
            self.exchanges.has_distributed_tensors |= any(kind.__name__ == "DTensor" for kind in types)
            # A quantised tensor turns the call into operators on its parts, which come back here.
            return NotImplemented
        if fakes.reads_metadata(func):
            return func(*args, **kwargs)
        opened = self.host.open_operator(func, args)
        if opened is not None:
            self.watcher.namespaces.hold(opened)
            with self:
                return opened(*args, **kwargs)
        hooks = _set_hooks(_IDLE, _IDLE)
        try:
            with DisableTorchFunction(), fakes.computing(self.generic):
                return self.record(func, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if (answer := self.contents.result(func, args, kwargs)) is not UNKNOWN:
                return answer
            self.refuse(_VALUE_REASON)
        except Exception as error:
            self.refuse(f"{func} cannot be traced ({first_line(error)})")
        finally:
            _set_hooks(*hooks)

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self.refuse("it turns gradients on or off")
        if (result := self.exchanges.result(func, args, kwargs)) is not LOCAL:
            return result
        if func in _LITERAL_OPS and not isinstance(args[0], FakeTensor):
            if args[0].numel() > _MAX_LITERAL_ELEMENTS:
                self.refuse("it builds a large tensor from Python data")
            with self.paused():
                func, args = aten.clone.default, (self._literal(args[0].clone()),)
        else:
            func, args, kwargs = strengths.as_inputs((func, args, kwargs), self)
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(func, named):
            self.refuse("it draws random numbers")
        name, written = f"{func.namespace}.{func.__name__}", execute.written_by(func, args, kwargs)
        if operators.has_effects(func, named):
            self.refuse(f"it calls {func.overloadpacket}, which has effects that must not be repeated")
        if not operators.is_portable(name):
            self._note_writes(func, written)
            self.call_operator(func, args, kwargs, written, result := func(*args, **kwargs))
            return result
        operands = tuple(map(self.operand, args))
        keywords = tuple((name, self.operand(value)) for name, value in kwargs.items())
        attends = func is aten.scaled_dot_product_attention.default
        if (backends := flags.attention_backends(args[0].device) if attends else None) is not None:
            keywords += ((ATTENTION_BACKENDS, ("list", *map(str, backends))),)
        self._note_writes(func, written)
        result = func(*args, **kwargs)
        if attends and backends != flags.attention_backends(args[0].device):
            self.reordered_attention = True
        results = execute.as_values(execute.without_lengths(name, result))
        if not all(item is None or isinstance(item, FakeTensor) for item in results):
            self.refuse(_VALUE_REASON)
        if args and result is args[0] and not func._schema.is_mutable:
            return result
        if func in _SLICES and fakes.hints(result.shape) == fakes.hints(args[0].shape):
            # Torch skips a slice that takes everything unless sizes are symbols. Both traces must read alike.
            self._operands[id(result)] = operands[0]
            self._aliases[id(result)] = result
            self._aliases[id(args[0])] = args[0]
            return result
        self._add_op((name, operands, keywords), results)
        return result

    def _add_op(self, op: Op, results: list[Any]) -> None:
        self.ops.append(op)
        for tensor in results:
            if tensor is not None:
                self._operands.setdefault(id(tensor), ("val", len(self.values)))
                self._owners.setdefault(fakes.storage_id(tensor), tensor)
                if self.packed:
                    self.packed.let_take_classes(tensor)
            self.values.append(tensor)
        self.starts.append(len(self.values))

    def _note_writes(self, func: Any, written: list[Any]) -> None:
        for tensor in written if func is not aten.detach_.default else ():
            self.contents.note_write(self.packed.fake(tensor))
            if torch.Tag.inplace_view not in func.tags:
                self.note_write(tensor)
            elif self.source(tensor) or id(tensor) in self._aliases:
                self.refuse("it reshapes an argument in place")
            else:
                self.reshapes_in_place = True

    def note_write(self, tensor: Any) -> None:
        tensor = self.packed.fake(tensor)
        if target := self.source(self.owner(tensor)):
            if target.is_weight:
                self.refuse("it writes into its own weights or buffers")
            self.written.add(self.operand(target.tensor)[1])


def _set_hooks(profile: Any, tracer: Any) -> tuple[Any, Any]:
    previous = sys.getprofile(), sys.gettrace()
    sys.setprofile(profile)
    sys.settrace(tracer)
    return previous


def _draws(func: Any, named: dict[str, Any]) -> bool:
    if "attention" in func.__name__:
        return bool(named.get("dropout_p"))
    if "dropout" in func.__name__:
        return bool(named.get("p") and named.get("train"))
    return True


class _MetadataReads(TorchFunctionMode):
    """Sees what never reaches the dispatcher: `x.shape`, `x.dtype`, `x.data_ptr()`."""

    is_kilns = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _RAW_ACCESS:
            text = f"it reaches into a tensor's memory ({name}), as kernels from outside torch do"
            self._recorder.refuse(text, Code.NATIVE_CODE, sys._getframe(1).f_globals.get("__name__"))
        if name == "requires_grad_" and is_foreign(sys._getframe(1).f_globals.get("__name__")):
            self._recorder.refuse("it turns gradients on or off")
        if name in _VALUE_ACCESS:
            if (answer := self._recorder.contents.read(func, args, kwargs or {})) is not UNKNOWN:
                return answer
            self._recorder.refuse(_VALUE_REASON)
        if name == "__set__":
            self._recorder.refuse("it sets an attribute of a tensor")
        member = func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else name
        if member in _BOOKKEEPING and is_foreign(sys._getframe(1).f_globals.get("__name__")):
            return self._recorder.read_bookkeeping(self._recorder.packed.fake(args[0]), member)
        if packed := self._recorder.packed:
            return packed.call(func, types, args, kwargs or {}, self._run, self)
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            self._recorder.look_at(value)
        return func(*args, **kwargs)
