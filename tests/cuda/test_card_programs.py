"""On a card too, the recorder writes the programs that f59ca35 wrote."""

import json

import pytest

from devkit import golden
from devkit.host import is_pinned
from devkit.models import on_card
from devkit.paths import ROOT

GOLDEN = json.loads((ROOT / "tests" / "store" / "golden.json").read_text(encoding="utf-8"))


@pytest.mark.mock_card
@pytest.mark.parametrize("name", [name for name in GOLDEN if "cuda" in name])
def test_programs_are_as_they_were(name):
    if not is_pinned(on_card.start_host()):
        pytest.skip("another ComfyUI has other models' code")
    assert golden.hashes(name) == GOLDEN[name]
