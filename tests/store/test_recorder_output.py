"""The recorder writes the programs that f59ca35 wrote, so the graphs in users' files keep their names."""

import json
from pathlib import Path

import pytest
import torch

from devkit import golden
from devkit.host import is_pinned
from kiln.engine.backends.base import Backend
from kiln.engine.compile.graphs import exact_name, generic_name
from kiln.engine.ir.program import Program

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if " " in name else pytest.mark.slow) for name in GOLDEN if "cuda" not in name]
)
def test_programs_are_as_they_were(host, name):
    if not is_pinned(host):
        pytest.skip("another ComfyUI has other models' code")
    assert golden.hashes(name) == GOLDEN[name], "Put a change in a pass. Only a new torch or host may change these."


def test_names_follow_from_programs_as_they_did():
    ops = (("aten.sin.default", (("in", 0),), ()),)
    program = Program((((2, 3), (3, 1), torch.float32, torch.device("cpu")),), ops, (("v", 0),), (), (), (), ())
    backend = Backend(program.device)
    backend.facts = {"torch": "2.9.0", "system": "Linux", "device": "cpu"}
    assert [exact_name(backend, program, False), generic_name(backend, program, True)] == [
        "b85b8f43a7c783b55a7c69ce",
        "a7d6d0f006ded9e274781cd4-ce5b1e87",
    ]
