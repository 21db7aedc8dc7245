"""A program that has been through a pass computes what the block does, without copies that no one needs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from devkit.toys import noise
from kiln.engine.backends.inductor import FxGraph
from kiln.engine.passes.heads import MergedHeads
from kiln.engine.passes.rewrite import replace_operators
from kiln.engine.trace.host import Host
from kiln.engine.trace.tracer import trace


class MergesHeads(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x.sin(), x, x).transpose(1, 2).reshape(2, 5, 24)


class UsesTheHeadsToo(nn.Module):
    def forward(self, x):
        heads = F.scaled_dot_product_attention(x.sin(), x, x)
        merged = heads.transpose(1, 2).reshape(2, 5, 24)
        merged += 1
        return merged + heads.view(2, 5, 24)


class MergesSomethingElse(nn.Module):
    def forward(self, x):
        other, shifted = x.cos(), x + 1
        heads = F.scaled_dot_product_attention(x.sin(), x, x)
        other.transpose(1, 2)
        return shifted.reshape(2, 5, 24) + heads.view(2, 5, 24)


class NarrowsToOneChannel(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.widen = nn.Conv2d(4, 1, 1), nn.Conv2d(1, 64, 7, padding=3)

    def forward(self, x):
        return self.widen(self.narrow(x)).view(1, -1).tanh()


@torch.no_grad()
def test_a_rewritten_operator_gives_the_same_strides_where_a_size_is_one():
    def channels_last(x, weight, bias, *settings):
        if len(weight) == 1:
            return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        return None

    module, x = NarrowsToOneChannel(), noise(1, 4, 64, 64).cpu()
    graph = FxGraph(
        replace_operators(trace(Host(), module, (x,), {}).program, {"aten.conv2d.default": channels_last})
    ).graph
    torch.testing.assert_close(graph(x, *module.parameters())[0], module(x))


@pytest.mark.parametrize(("kind", "copies_after"), [(MergesHeads, 0), (UsesTheHeadsToo, 1), (MergesSomethingElse, 0)])
@torch.no_grad()
def test_attention_is_laid_out_for_merging_its_heads(kind, copies_after):
    x = noise(2, 3, 5, 8, seed=1).cpu()
    graph = FxGraph(MergedHeads()(trace(Host(), kind(), (x,), {}).program)).graph
    torch.testing.assert_close(graph(x)[0], kind()(x))
    names = [str(node.target) for node in graph.graph.nodes]
    last_attention = max(place for place, name in enumerate(names) if "attention" in name)
    assert names[last_attention:].count("aten.clone.default") == copies_after
