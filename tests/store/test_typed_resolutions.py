"""Warm Up's list, as people type it."""

import pytest

from kiln.engine.errors import KilnError
from kiln.engine.hosts.comfy.resolutions import parse


@pytest.mark.parametrize(
    "text",
    [
        "1024x1024, 832 × 1216",
        "1024X1024;832*1216;",
        "\r\n1024x1024\r\n\r\n832x1216\r\n",
        "１０２４ｘ１０２４，８３２×１２１６",
        "\ufeff1024x1024\u00a0832\u200bx1216px\t1024x1024",
    ],
)
def test_what_people_type_is_read(text):
    assert parse(text) == [(1024, 1024), (832, 1216)]


@pytest.mark.parametrize(
    "entry",
    ["1024", "1024 by 768", "16:9", "-64x64", "64x64x64", "1.024x768", "0x64", "9000x64", "64x" + "9" * 30, "64x64²"],
)
def test_anything_else_is_quoted(entry):
    with pytest.raises(KilnError) as error:
        parse(f"512x512, {entry}\n640x640")
    assert repr(entry) in str(error.value)


def test_an_empty_or_overlong_list_is_refused():
    with pytest.raises(KilnError, match="empty"):
        parse(" \n;")
    with pytest.raises(KilnError, match="too long from '96x64'"):
        parse(",".join(f"{width}x64" for width in range(64, 200)))
    with pytest.raises(KilnError, match="too long"):
        parse("64x64," * 10**5)
