"""`precision: int8` on trained weights, beside the fp8 storage that people already accept."""

import pytest

from devkit import trained_int8
from devkit.matrix import only
from kiln.engine.errors import first_line


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("name", only(["facebook/dinov2-small"], trained_int8.MODELS))
def test_the_error_is_below_that_of_fp8_weights(name):
    try:
        model, inputs = trained_int8.load(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had here ({first_line(error)})")
    figures = trained_int8.measure(model, inputs)
    assert figures["blocks"] >= 0.75 * figures["of"] and figures["graph calls"] and not figures["eager calls"]
    assert 1e-3 < figures["int8"] < figures["fp8 weights"]
