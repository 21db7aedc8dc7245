"""For verifying: runs large convolutions a strip at a time, because oneDNN works on copies of the image and result."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STRIP_BYTES = 2**25


class InStrips(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d and len(args) == 7 and _keeps_its_rows(*args) and args[0].nbytes > _STRIP_BYTES:
            return _in_strips(*args)
        return func(*args, **kwargs or {})


def _keeps_its_rows(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, _: int) -> bool:
    if not (type(x) is Tensor and x.is_cpu and x.dim() == 4 and x.is_contiguous() and weight.is_contiguous()):
        return False
    return stride == dilation == (1, 1) and type(padding) is tuple and 2 * padding[0] + 1 == weight.shape[2]


def _in_strips(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    height, margin = x.shape[2], weight.shape[2] // 2
    rows = max(height * _STRIP_BYTES // x.nbytes, 1)
    result = x
    for top in range(0, height, rows):
        start = max(top - margin, 0)
        strip = torch.conv2d(x[:, :, start : top + rows + margin], weight, *settings)
        if not top:
            result = strip.new_empty(*strip.shape[:2], height, strip.shape[3])
        result[:, :, top : top + rows] = strip[:, :, top - start :][:, :, :rows]
    return result
