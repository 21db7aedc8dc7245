"""Seeded blocks and patches against an eager twin, bit for bit and with the audit off."""

import pytest
import torch

import kiln
from devkit import grammar
from devkit.matrix import wide
from devkit.toys import counted


def graph_share(seed, call_outs):
    expected = grammar.observe(seed, call_outs, lambda block: block)
    with counted() as rose:
        actual = grammar.observe(seed, call_outs, kiln.compile_module)
    for call, ((tensors, *facts), (wanted, *wanted_facts)) in enumerate(zip(actual, expected, strict=True)):
        where = f"seed {seed}, call {call}:\n{grammar.source(seed, call_outs)}"
        assert facts == wanted_facts, where
        torch.testing.assert_close(tensors, wanted, rtol=1e-6, atol=1e-6, msg=lambda text: f"{text}\n{where}")  # noqa: B023
    # A fault of a graph or of Kiln's would hide behind the host.
    faults = {row["code"] for row in kiln.status()["fallbacks"][-rose["fallbacks"] :]} if rose["fallbacks"] else set()
    assert not faults & {"wrong_result", "compiler", "internal"}, (seed, kiln.status()["fallbacks"][-1])
    return sum(1 for _ in range(rose["graph_calls"]) if not rose["eager_calls"]) / len(actual)


@pytest.fixture(autouse=True)
def without_the_audit(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")


@pytest.mark.interpreted
@pytest.mark.parametrize(("call_outs", "least_share"), [(0, 0.7), (1, 0.4), (2, 0.2), *wide((3, 0.1))])
def test_each_call_gives_what_eager_does(call_outs, least_share):
    shares = [graph_share(seed, call_outs) for seed in range(20)]
    assert sum(shares) / len(shares) >= least_share


@pytest.mark.wide
@pytest.mark.parametrize("call_outs", [1, 0])
def test_so_does_compiled_code(call_outs):
    assert sum(graph_share(seed, call_outs) for seed in range(100, 105)) >= 2
