"""Products that Inductor has no code for. Generated code calls them by name."""

import torch
from torch import Tensor


def joined_linear(inputs: list[Tensor], weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    """Each input through its own layer, with the tokens of the results end to end."""
    lengths = [each.size(1) for each in inputs]
    joined = inputs[0].new_empty(len(inputs[0]), sum(lengths), len(weights[0]))
    for number, (x, weight, rows) in enumerate(zip(inputs, weights, joined.split(lengths, 1), strict=True)):
        # A batched product would first copy the bias into every row.
        for sample, target in zip(x, rows, strict=True):
            if biases:
                torch.addmm(biases[number], sample, weight.t(), out=target)
            else:
                torch.mm(sample, weight.t(), out=target)
    return joined
