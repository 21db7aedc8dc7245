"""Compiled graphs on trained weights."""

import pytest

import kiln
from devkit import trained
from devkit.meter import TOLERANCE, counting, relative_error
from kiln.engine.errors import first_line


@pytest.mark.wide
def test_a_trained_model_gives_the_same_pictures():
    try:
        pipe = trained.load()
    except OSError as error:
        pytest.skip(f"{trained.MODEL} cannot be had here ({first_line(error)})")
    eager = trained.sample(pipe)
    with counting() as rose:
        compiled = trained.sample(kiln.compile_pipe(pipe, options={"on_failure": "stop"}))
    assert rose["graph_calls"] and not rose["eager_calls"]
    assert 0 < relative_error(compiled, eager) < TOLERANCE
    assert (trained.levels(compiled).int() - trained.levels(eager)).abs().max() <= 1
    # Pictures, where neighbouring pixels are alike, and not noise or one colour.
    assert 0 < 3 * eager.diff(dim=1).abs().mean() < (eager - eager.roll(1, 0)).abs().mean()
