"""Integers that bound slices, and the lengths of tables, are sizes. And sizes in rotation are traced once."""

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.compile import migrations
from kiln.engine.compile.graphs import generic_prefix
from kiln.engine.ir.program import digest
from kiln.engine.runtime.engine import DEFAULT
from kiln.engine.trace import tracer
from kiln.engine.trace.host import Host

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


class Cutting(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.layer, self.scales, self.cut = nn.Linear(16, 16), nn.Parameter(torch.empty(3, 16)), cut

    def forward(self, x, given):
        h = self.layer(x)
        self.cut(h, given, self.scales)
        return x + h.tanh()


def by_segments(h, segments, scales):
    for start, end, row in segments:
        h[start:end].mul_(1 + scales[row])


def closing_over(text):
    def attend(h):
        h[:text].add_(h[text:].mean(0))

    return attend


# What the block does with its argument, and that argument for a length of text.
WAYS = {
    "segments": (by_segments, lambda n: [(0, n, 0), (n, n + 6, 1), (n + 6, 70, 2)]),
    "slice": (lambda h, part, _: h[part].neg_(), lambda n: slice(n, n + 20)),
    "closure": (lambda h, attend, _: attend(h), closing_over),
    "option": (lambda h, options, _: h[-options["lengths"][0] :].neg_(), lambda n: {"lengths": [n]}),
    "sum": (lambda h, options, _: h[: -sum(options["lengths"])].neg_(), lambda n: {"lengths": [n, 4 + n % 3]}),
    "split": (lambda h, sizes, _: h.copy_(torch.cat(h.split(sizes)[::-1])), lambda n: (n, 70 - n)),
}


def new_graphs(model, calls, **options):
    """For each call."""
    fast, counts = kiln.compile_module(model, options=options), []
    for args in calls:
        with counted() as rose:
            result = fast(*args)
        assert rose["graph_calls"] and not rose["eager_calls"]
        with torch.no_grad():
            assert relative_error(result, model._call_impl(*args)) < 1e-5
        counts.append(rose["compiles"])
    return counts


@pytest.mark.parametrize(
    "way", [*WAYS, pytest.param("segments", marks=pytest.mark.interpreted(False), id="segments, compiled")]
)
def test_new_bounds_in_tensors_of_one_shape_compile_nothing_after_the_second(way):
    (cut, given), x = WAYS[way], noise(70, 16)
    model = seeded(Stack(Cutting(cut), Cutting(cut)))
    assert new_graphs(model, ((x, given(n)) for n in (11, 17, 23, 8, 32, 2))) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("batch", [1, 2])
def test_equal_parts_of_tensors_of_new_sizes_compile_nothing_after_the_second(batch):
    calls = ((noise(batch, length, 64)[:, :4],) for length in (9, 12, 7, 20))
    assert new_graphs(seeded(Residual()), calls) == [1, 1, 0, 0]


def generic_and_exact(cut, traced, other):
    model, x = seeded(Cutting(cut)), noise(70, 16)
    with torch.no_grad():
        first, second = (tracer.trace(Host(), model, (x, given), {}) for given in (traced, other))
        return tracer.trace_generic(Host(), model, (x, traced), {}, first), second.program


@pytest.mark.parametrize(("end", "serves"), [(2, True), (1, False)])
def test_a_bound_that_counted_from_the_end_does_not_become_zero(end, serves):
    generic, exact = generic_and_exact(lambda h, n, _: h[: 1 - n].neg_(), 11, end)
    assert (generic.sizes_for(exact) is not None) == serves


@pytest.mark.parametrize("end", [lambda a, b: a * b, lambda a, b: a - b, lambda a, b: 40 + b - a])
def test_integers_that_come_only_together_get_values_that_a_graph_takes(end):
    generic, exact = generic_and_exact(lambda h, pair, _: h[: end(*pair)].neg_(), (6, 4), (9, 3))
    assert min(generic.sizes_for(exact).values()) >= 1


def test_an_integer_that_has_to_stay_one_leaves_the_other_sizes_free():
    def cut(h, options, _):
        h[:5].mul_({3: 2, 4: 5}[options["kind"]])

    model = seeded(Stack(Cutting(cut), Cutting(cut)))
    calls = ((noise(n, 16), {"kind": kind}) for n, kind in ((20, 3), (30, 3), (40, 3), (40, 4)))
    assert new_graphs(model, calls, sizes="any-size") == [1, 0, 0, 1]


class LookingUp(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.table, self.norm, self.use = nn.Embedding(50, 16), nn.LayerNorm(16), use

    def forward(self, tokens):
        return self.norm(self.use(self.table, tokens))


USES = {
    "embedding": lambda table, tokens: table(tokens),
    "index": lambda table, tokens: table.weight[tokens - len(tokens)],
    "index_select": lambda table, tokens: table.weight.index_select(0, tokens),
}


def growing(model):
    for length in (50, 51, 59, 200):
        model.table.weight = nn.Parameter(noise(length, 16, seed=length), False)
        yield (torch.tensor([3, length - 1, 0, 7], device=model.norm.weight.device),)


@pytest.mark.parametrize("use", [*USES, pytest.param("index", marks=pytest.mark.interpreted(False), id="compiled")])
def test_a_table_that_grows_compiles_nothing_after_its_second_length(use):
    model = seeded(LookingUp(USES[use]))
    assert new_graphs(model, growing(model)) == [1, 1, 0, 0]


def test_a_table_that_is_also_computed_with_is_a_weight():
    model = seeded(LookingUp(lambda table, tokens: table(tokens) + table.weight.mean(0)))
    assert new_graphs(model, growing(model)) == [1, 1, 1, 1]


def test_a_graph_file_that_names_a_graph_by_its_tables_length_is_still_searched():
    model = seeded(LookingUp(USES["embedding"]))
    with torch.no_grad():
        program = tracer.trace(Host(), model, next(growing(model)), {}).program
    backend = DEFAULT.backend(program.device)
    earlier = digest(program.outline(any_tables=False), backend.facts, False) + "-0"
    assert not earlier.startswith(generic_prefix(backend, program, False))
    assert migrations.earlier_names([earlier, "other"], backend, program, False) == [earlier]


@pytest.mark.parametrize("sizes", ["auto", "per-resolution"])
def test_sizes_in_rotation_are_traced_once(sizes, monkeypatch):
    monkeypatch.setenv("KILN_RESOLUTIONS", "2")
    fast = kiln.compile_module(seeded(Stack(Residual(), Residual())), options={"sizes": sizes})
    for lap in range(2):
        with counted() as rose:
            for tokens in range(10, 22):
                fast(noise(2, tokens, 64))
        assert rose["graph_calls"] == 24 and bool(rose["traces"]) == bool(rose["compiles"]) == (not lap)
    assert len({row["key"] for row in kiln.status()["graphs"]}) == (1 if sizes == "auto" else 2)


def test_more_sizes_than_are_kept_are_reported(monkeypatch, caplog):
    monkeypatch.setenv("KILN_RESOLUTIONS", "1")
    monkeypatch.setattr(DEFAULT.entries, "_has_warned", False)
    fast = kiln.compile_module(seeded(Stack(Residual(), Residual())))
    with counted() as rose:
        for tokens in (*range(10, 19), 10, 11):
            fast(noise(2, tokens, 64))
    assert rose["graph_calls"] == 22 and caplog.text.count("Raise KILN_RESOLUTIONS") == 1
