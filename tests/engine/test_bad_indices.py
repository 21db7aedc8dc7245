"""A bad index or divisor is the host's own error, and the graph serves the next call."""

import copy

import pytest
import torch
import torch.nn.functional as F

import kiln
from devkit.meter import loaded_graphs, relative_error
from devkit.toys import DEVICE, Residual, counted, noise, seeded
from kiln.engine.backends.index_check import IndexCheck
from kiln.engine.ir import execute
from kiln.engine.passes.clamp import ClampedIndices
from kiln.engine.trace import tracer as trace
from kiln.engine.trace.host import Host

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU a bad index ends the process's use of it"),
]

ROWS = 8


def wide(index):
    return index[:, None].expand(-1, 64)


def shifted_in_place(x, i):
    index = i.clone()
    index[1:].sub_(1)
    return x.index_select(0, index.add_(1)[1:])


def clamped_and_then_moved(x, i):
    index = i.clamp(0, ROWS - 1)
    index.view(-1).copy_(i)
    return F.embedding(index, x)


def put_after_a_mask(x, i):
    x = x.view(2, 4, ROWS, 8).clone()
    x[x[..., 0, 0] > 1e9] = 0
    x[:, 1, i] = 2.0
    return x


# Each takes ROWS rows and some indices.
GATHERS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding that is partly used": lambda x, i: F.embedding(i, x)[:1] * 2,
    "embedding_bag": lambda x, i: F.embedding_bag(i.view(2, -1), x),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select of int32": lambda x, i: x.T.index_select(-1, i.int()),
    "gather": lambda x, i: x.gather(0, wide(i)),
    "gather like another": lambda x, i: x.gather(0, i[:, None].expand_as(x[:4])),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 0),
    "index": lambda x, i: x[i],
    "index of two dimensions": lambda x, i: x.view(4, 16, ROWS)[torch.arange(4), :, i],
    "take": lambda x, i: x[:, 0].take(i),
    "put": lambda x, i: x[:, 0].put(i, x[:4, 1]),
    "scatter": lambda x, i: x.scatter(0, wide(i), 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, wide(i), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, wide(i), x, "amax"),
    "index_put": put_after_a_mask,
    "index_add": lambda x, i: x.clone().index_add_(0, i, x[:4]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:4]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "one_hot": lambda x, i: F.one_hot(i, ROWS).float() @ x,
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:4], i, reduction="none", ignore_index=-1),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :1, :4], i[None, None], 2),
    "chained": lambda x, i: F.embedding((torch.arange(ROWS) * 2 - 2)[i] // 2 + 1, x),
    "computed from activations": lambda x, i: F.embedding((x[:4, 0].sigmoid() / 2 + i).floor().long(), x),
    "written in place": shifted_in_place,
    "in range until it is written to": clamped_and_then_moved,
    "floor division": lambda x, i: x[:4] * wide(100 // (i + 1)),
    "truncating division": lambda x, i: x[:4] * wide(torch.div(i + 50, i + 1, rounding_mode="trunc")),
    "remainder": lambda x, i: x[:4] * wide((i + 50) % (i + 1) + torch.fmod(i + 50, i - ROWS)),
    "assertion": lambda x, i: (torch._assert_async((i < ROWS).all()), x * 2)[1],
}
# The second of a call's indices, in turn.
TRIED = (ROWS + 100, 3, ROWS, ROWS - 1, -1, -ROWS, -ROWS - 1, 2**40, 3)


class Gathers(Residual):
    def __init__(self, *names):
        super().__init__()
        self.names = names

    def forward(self, x, *indices):
        x = super().forward(x)
        return torch.cat([GATHERS[name](x, i).flatten() for name, i in zip(self.names, indices, strict=True)])


def outcome(model, *args):
    try:
        return model(*args)
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)


def same_as_eager(model, eager, *args):
    """Returns whether eager raised."""
    with counted() as rose:
        expected, actual = outcome(eager, *args), outcome(model, *args)
    assert not rose["fallbacks"], kiln.report()
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple) and actual == expected and not rose["graph_calls"]
    else:
        assert relative_error(actual, expected) < 1e-5
        # Torch's releases differ on whether this operator wraps, so the host decides.
        assert rose["graph_calls"] == 1 or ("take_along_dim" in eager.names and rose["eager_calls"] == 1)
    return isinstance(expected, tuple)


def pair(*names, **options):
    eager = seeded(Gathers(*names))
    return kiln.compile_module(copy.deepcopy(eager), options={"on_failure": "stop"} | options), eager


def with_second(value):
    return torch.tensor([2, value, 5, 6])


@pytest.mark.parametrize("name", GATHERS)
def test_each_call_ends_as_the_hosts_does(name):
    model, eager = pair(name)
    raised = [same_as_eager(model, eager, noise(ROWS, 64), with_second(value)) for value in TRIED]
    assert (any(raised) or name == "take_along_dim") and not raised[1]


@pytest.mark.interpreted(False)
@pytest.mark.parametrize("sizes", ["per-resolution", pytest.param("any-size", marks=pytest.mark.slow)])
def test_compiled_code_neither_aborts_nor_wraps(sizes):
    names = [name for name in GATHERS if name not in ("take_along_dim", "assertion")]
    model, eager = pair(*(names if sizes == "per-resolution" else names[:1] + names[-7:]), sizes=sizes)
    for place in range(len(eager.names)):
        for value in TRIED:
            indices = [with_second(value if at == place else 3) for at in range(len(eager.names))]
            same_as_eager(model, eager, noise(ROWS, 64), *indices)


def test_a_text_encoder_with_too_few_embeddings():
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    eager = seeded(CLIPTextModel(CLIPTextConfig(**sizes, num_hidden_layers=2, bos_token_id=0, eos_token_id=1)))
    model, good = kiln.compile_module(copy.deepcopy(eager), options={"on_failure": "stop"}), torch.arange(77)[None]
    calls = []
    for bad in (100, -1, 100):
        with torch.no_grad(), pytest.raises(IndexError, match="index out of range in self"):
            model(good.where(good != 5, bad))
        with counted() as rose:
            assert relative_error(model(good)[0], eager(good)[0]) < 1e-5
        calls.append((rose["graph_calls"], rose["eager_calls"]))
    assert calls == [(3, 0)] * 3 and not any(graph.failure for graph in loaded_graphs())


def test_a_buffer_of_indices_is_checked_at_each_call_and_an_argument_is_written_once():
    class Counts(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", torch.arange(4))

        def forward(self, x, step):
            step += 1
            return super().forward(x).index_select(0, self.order + step)

    model, step = kiln.compile_module(seeded(Counts())), torch.zeros(1, dtype=torch.int64)
    with counted() as rose:
        for _ in range(3):
            model(noise(ROWS, 64), step)
        model.order[0] = -5
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(noise(ROWS, 64), step)
    assert (rose["graph_calls"], rose["fallbacks"], int(step)) == (3, 0, 4)


def program_of(function, *args):
    class Block(Residual):
        def forward(self, x, *rest):
            return function(super().forward(x), *rest)

    with torch.no_grad():
        return trace.trace(Host(), seeded(Block()), (noise(ROWS, 64), *args), {}).program


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 / x.floor() % 3,
        lambda x: F.embedding(x.argmax(0), x),
        lambda x: x.gather(1, x.topk(2).indices.flip(0)),
        lambda x: x[x[:, 0].long().clamp(0, ROWS - 1)],
        lambda x: x[x[:, 0].long() % ROWS],
    ],
)
def test_nothing_is_checked_where_nothing_can_be_out_of_range(function):
    assert not IndexCheck(program_of(function), ())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.embedding(x.argmax(1), x),
        lambda x: x[x[:, 0].long().clamp(0, ROWS)],
        # Clamping leaves a NaN as it is.
        lambda x: x[x[:, 0].clamp(0, ROWS - 1).long()],
    ],
)
def test_what_only_seems_in_range_is_checked(function):
    assert IndexCheck(program_of(function), ())


def test_the_check_computes_only_the_indices_and_constant_ones_only_once(monkeypatch):
    def gathers(x, i):
        return x.gather(0, i.expand_as(x)) + F.embedding(torch.arange(ROWS), x)

    program, call, called = program_of(gathers, torch.zeros(1, 1, dtype=torch.int64)), execute.call, []
    monkeypatch.setattr(execute, "call", lambda name, *rest: called.append(name.split(".")[1]) or call(name, *rest))
    check = IndexCheck(program, ())
    called.clear()
    for _ in range(2):
        check([torch.zeros(shape, dtype=dtype) for shape, _, dtype, _ in program.inputs])
    assert [name for name in called if name != "detach"] == ["expand_as", "arange", "expand_as"]


def test_a_graph_that_rounds_an_index_over_the_edge_stays_inside():
    program = program_of(lambda x: x[(x[:, 0] * 0 + ROWS).long()] * (1 // (x[:, :1] * 0).long()))
    inputs = [noise(*shape) for shape, *_ in program.inputs]
    with pytest.raises(IndexError):
        execute.run(program, inputs)
    assert execute.run(ClampedIndices()(program), inputs)[0].isfinite().all()
