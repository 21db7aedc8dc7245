"""Torch's CUDA operators on the mock card: its CPU kernels, on the card's memory and in the order of its streams."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import control
from .control import Launch

aten = torch.ops.aten

_library = torch.library.Library("aten", "IMPL")
_CPU = torch.device("cpu")
_HALF = (torch.float16, torch.bfloat16)
# These launch nothing, or nothing but a copy.
_OWN = ("empty", "set_", "resize", "record_stream", "_fused_sdp_choice", "is_set_to", "_local_scalar", "_efficientzero")
# cuBLAS sums in float32, and the CPU's half-precision products are slow.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """Whatever watches or changes the caller's operators must not see the card's arithmetic."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


def _stream() -> int:
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return type(value)([_mapped(function, item) for item in value]) if type(value) in (list, tuple) else function(value)


def _on_its_card(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """As torch's own operators do, it makes its tensors' card the current one, and takes none of another."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        found: list[Any] = []
        _mapped(found.append, (args, kwargs))
        devices = (each.device if isinstance(each, Tensor) else each for each in found)
        cards = sorted({each.index for each in devices if _is_card(each)})
        if cards[1:]:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got the cards {cards}")
        with torch.cuda.device(cards[0] if cards else -1):
            return kernel(*args, **kwargs)

    return guarded


def _is_card(value: Any) -> bool:
    return isinstance(value, torch.device) and value.type == "cuda" and value.index is not None


def _copy_between_cards(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """On the source's stream, in step with the target's."""
    if not (target.is_cuda and source.is_cuda) or target.device == source.device:
        return _on_its_card("copy_", _copy)(target, source, non_blocking)  # type: ignore[no-any-return]
    sending, receiving = map(torch.cuda.current_stream, (source.device, target.device))
    with torch.cuda.device(source.device):
        sending.wait_stream(receiving)
        _copy(target, source)
        receiving.wait_stream(sending)
    return target


class _Operands:
    """Turns an operator's arguments into the CPU's. A tensor of the card becomes its bare address."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return _CPU
        if isinstance(value, torch.Generator) and value.device.type == "cuda":
            value.set_offset(value.get_offset() + 4)
            return torch.Generator().manual_seed((value.initial_seed() + (value.get_offset() << 16)) % 2**63)
        if not (isinstance(value, Tensor) and value.is_cuda):
            return value
        span = sum((size - 1) * stride for size, stride in zip(value.size(), value.stride(), strict=True)) + 1
        self._ranges.append((value.data_ptr(), span * value.itemsize if value.numel() else 0))
        storage = torch._C._construct_storage_from_data_pointer(self._ranges[-1][0], _CPU, self._ranges[-1][1])
        return torch.empty(0, dtype=value.dtype, device=_CPU).set_(storage, 0, value.size(), value.stride())

    def use(self, stream: int) -> None:
        for start, size in self._ranges:
            control.use(stream, start, size)


def _empty_like(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.size(), value.stride(), dtype=value.dtype, device="cuda")


def _fill(targets: Any, results: Any) -> None:
    if isinstance(targets, Tensor):
        targets.copy_(results)
    elif isinstance(targets, list | tuple):
        for target, result in zip(targets, results, strict=False):
            _fill(target, result)


def _launch(name: str, function: Callable[..., Any], args: Any, kwargs: Any, targets: Any = None) -> None:
    """Has the card compute `function`, and put its results into `targets` if there are any."""
    operands = _Operands()
    args, kwargs, targets = _mapped(operands, (args, kwargs, targets))
    own, workspace = _stream(), control.workspace(_stream())

    def work(stream: int) -> None:
        if name in _PRODUCTS and control.workspace(own) != workspace:
            raise RuntimeError(f"a replayed {name} uses a cuBLAS workspace that has been freed")
        operands.use(stream)
        with on_the_cpu():
            _fill(targets, function(*args, **kwargs))

    control.count(b"captured" if control.is_capturing(_stream()) else b"native", 1)
    control.submit(_stream(), Launch(name), work)


def _pure(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that makes new tensors, whose layout only computing them tells."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        operands, stream = _Operands(), _stream()
        given, named = _mapped(operands, (args, kwargs))
        is_capturing = control.is_capturing(stream)
        if not is_capturing:
            operands.use(stream)
        with on_the_cpu():
            results = function(*given, **named)
        targets = _mapped(_empty_like, results)
        if is_capturing:
            _launch(name, function, args, kwargs, targets)
        else:
            _launch(name, lambda: results, (), {}, targets)
        return targets

    return kernel


def _writing(name: str, function: Callable[..., Any], schema: Any) -> Callable[..., Any]:
    written = [(place, each.name) for place, each in enumerate(schema.arguments) if each.is_write]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        unsized = {key: kwargs[key] for _, key in written if key in kwargs and not kwargs[key].numel()}
        if unsized:
            trial = {key: torch.empty(0, dtype=out.dtype, device=_CPU) for key, out in unsized.items()}
            function(*_mapped(_Operands(), args), **_mapped(_Operands(), kwargs) | trial)
            for key, out in unsized.items():
                out.resize_(trial[key].shape)
        _launch(name, function, args, kwargs)
        targets = [args[place] if place < len(args) else kwargs[key] for place, key in written][: len(schema.returns)]
        return tuple(targets) if len(targets) > 1 else targets[0] if targets else None

    return kernel


def _summing_in_float32(operator: Any) -> Callable[..., Any]:
    def product(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
        dtype = args[0].dtype
        if len({each.dtype for each in args if isinstance(each, Tensor)}) > 1:
            raise RuntimeError(f"{operator} expects matrices of one dtype")
        wide = (each.float() if isinstance(each, Tensor) and dtype in _HALF else each for each in args)
        result: Tensor = operator(*wide, **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return product


def _with_unrounded_numbers(operator: Any) -> Callable[..., Any]:
    """A GPU adds a number to half precision in float32, where a CPU rounds it first."""

    def add(first: Any, second: Any, *rest: Any, **named: Any) -> Any:
        kinds = [each.dtype if isinstance(each, Tensor) else float for each in (first, second)]
        if float not in kinds or not (half := set(kinds) & set(_HALF)):
            return operator(first, second, *rest, **named)
        wide = (each.float() if isinstance(each, Tensor) else each for each in (first, second))
        result = operator(*wide, *rest, **named)
        return first.copy_(result) if operator._schema.is_mutable else result.to(*half)

    return add


def _replacement(name: str, operator: Any) -> Callable[..., Any]:
    schema, packet = operator._schema, name.partition(".")[0]
    function = _summing_in_float32(getattr(aten, packet).default) if packet in _PRODUCTS else operator
    if packet.rstrip("_") in ("add", "sub") and not operator._schema.arguments[-1].is_write:
        function = _with_unrounded_numbers(operator)
    if "bitwise" in packet or "shift" in packet or packet.rstrip("_") in ("remainder", "fmod", "pow", "xlogy"):
        # These get a number where they declare a tensor, which only the whole packet takes from Python.
        function = operator.overloadpacket
    compute = _writing(packet, function, schema) if schema.is_mutable else _pure(packet, function)

    def check_device(value: Any) -> None:
        if isinstance(value, Tensor) and value.is_cpu and value.dim() and "index" not in packet:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda and cpu")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        _mapped(check_device, (args, kwargs))
        return compute(*args, **kwargs)

    return kernel


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    stream = _stream()
    if target.is_cuda and source.is_cuda:
        _launch("copy_", Tensor.copy_, (target, source), {})
        return target
    if target.is_cuda:
        staged = torch.empty_like(target, device=_CPU).copy_(source)
        landing = target if staged.stride() == target.stride() else _empty_like(staged)
        control.copy(landing.data_ptr(), staged.data_ptr(), staged.nbytes, 0, stream)
        if landing is not target:
            _copy(target, landing)
    else:
        operands = _Operands()
        alias = operands(source)
        operands.use(stream)
        control.count(b"copies", 1)
        target.copy_(alias)
    if not non_blocking and control.synchronize(stream):
        control.take_error()
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    return target


def _meta(value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    return torch.empty_strided(value.size(), value.stride(), dtype=value.dtype, device="meta") if is_tensor else value


def _convolution(transposed: bool) -> Callable[..., Tensor]:
    def convolve(x: Tensor, weight: Tensor, padding: Any, *settings: Any) -> Tensor:
        extra, stride, dilation, groups = settings[:4] if transposed else ([0] * len(padding), *settings[:3])
        last = (torch.channels_last, torch.channels_last_3d)[x.dim() - 4]
        is_last = any(torch._prims_common.suggest_memory_format(each) == last for each in (x, weight))
        wide = torch.promote_types(x.dtype, torch.float32)
        result = aten.convolution(
            x.to(wide), weight.to(wide), None, stride, padding, dilation, transposed, extra, groups
        )
        return result.to(x.dtype).clone(memory_format=last if is_last else torch.contiguous_format)

    # Working out a result's layout in Python takes longer than cuDNN's whole call.
    results: dict[Any, Tensor] = {}

    def count(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        control.count(b"native", 1)
        if (key := (x.shape, x.stride(), x.dtype, weight.shape, weight.stride(), str(settings))) not in results:
            results[key] = convolve(_meta(x), _meta(weight), *settings)
        return _empty_like(results[key])  # type: ignore[no-any-return]

    return _pure("convolution", convolve) if control.COMPUTES else count


def _attention(kind: str) -> Callable[..., Any]:
    operator = getattr(aten, f"_scaled_dot_product_{kind}").default
    names = [each.name for each in operator._schema.arguments]

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None = None, **rest: Any) -> Tensor:
        q, k, v, mask = (each if each is None else each.float() for each in (query, key, value, attn_bias))
        settings = {"is_causal": rest.get("is_causal", False), "scale": rest.get("scale"), "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **settings)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        control.count(kind.encode(), 1)
        results = _mapped(_empty_like, operator(*map(_meta, args), **kwargs))
        if control.COMPUTES:
            _launch(kind, attend, (), dict(zip(names, args, strict=False)) | kwargs, results[0])
        else:
            control.count(b"native", 1)
        return results

    return kernel


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype).contiguous(), scale


def _with_cpu_kernels() -> Iterator[tuple[str, Any]]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full.partition("::")
        if namespace == "aten" and not name.startswith(_OWN) and has_kernel(full, "CUDA") and has_kernel(full, "CPU"):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            if not operator.is_view:
                yield name, operator


def install() -> None:
    """cuDNN has no mock of its own, so its operators are replaced also when the card only counts."""
    kernels: dict[str, Callable[..., Any]] = {
        "cudnn_convolution": _convolution(transposed=False),
        "cudnn_convolution_transpose": _convolution(transposed=True),
    }
    for kind in ("cudnn_attention", "flash_attention", "efficient_attention"):
        if control.COMPUTES or kind == "cudnn_attention":
            kernels[f"_scaled_dot_product_{kind}"] = _attention(kind)
    if control.COMPUTES:
        kernels = {name: _replacement(name, operator) for name, operator in _with_cpu_kernels()} | kernels
        kernels |= {"copy_": _copy, "_fused_rms_norm": _pure("rms_norm", _rms_norm)}
        kernels["_foreach_copy_"] = lambda targets, sources, *_: _launch("copy_", _fill, (targets, sources), {})
    else:
        kernels["equal"] = lambda *_: True
    if control.CARDS > 1:
        kernels = {name: _on_its_card(name, kernel) for name, kernel in kernels.items()}
        kernels |= {"copy_": _copy_between_cards} if control.COMPUTES else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA")
