"""The shape of the engine: which way imports point, who knows of devices, and where state lives."""

import ast
import graphlib
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from devkit.paths import ROOT
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine import private
from kiln.engine.guard import versions
from kiln.engine.runtime.engine import Engine, Setup
from kiln.engine.runtime.runner import Runner
from kiln.engine.trace.host import Host

ENGINE = ROOT / "engine"
FILES = {file.relative_to(ENGINE).as_posix(): ast.parse(file.read_bytes()) for file in ENGINE.rglob("*.py")}
# Each may import only those before it.
ORDER = "__init__ private errors files forks leftovers shared stalls threads ranks options settings report".split()
ORDER += ["ir", "store", "guard", "callouts", "trace", "passes", "backends", "compile", "runtime", "hosts"]
ORDER += ["api", "self_test", "idle_api"]
# A GPU graph may hold loops for the CPU, so `cuda` may import `cpu`.
APART = {"cpu": "cuda", "comfy": "diffusers", "diffusers": "comfy"}
# Calls whose results, once made, never change.
CONSTANT = re.compile(r"re\.compile|operator\.\w+|getattr|TypeVar|Reason|Feature|frozenset|tuple|range|nullcontext")


def imported_by(name):
    for node in ast.walk(FILES[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            folder = name.split("/")[: -node.level]
            assert node.level <= name.count("/") + 1, f"{name} imports from outside the engine"
            yield from ([*folder, *filter(None, (node.module or "").split(".")), each.name] for each in node.names)


def test_imports_point_one_way():
    for name in FILES:
        own = name.removesuffix(".py").split("/")
        for target in imported_by(name):
            assert ORDER.index(target[0]) <= ORDER.index(own[0]), (name, target)
            if len(own) > 2 and own[0] == target[0]:
                assert target[1] != APART.get(own[1]), (name, target)
            if target[:2] in (["backends", "cpu"], ["backends", "cuda"]):
                assert (own[0] == "backends" and len(own) > 2) or name == "backends/choose.py", (name, target)


def test_no_folder_has_a_circle_of_imports():
    def files(name):
        paths = ("/".join(part) + ".py" for target in imported_by(name) for part in (target, target[:-1]))
        return {path for path in paths if path in FILES}

    graphlib.TopologicalSorter({name: files(name) for name in FILES}).prepare()


def test_no_two_classes_have_one_name():
    names = Counter(node.name for tree in FILES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_torchs_private_names_are_reached_through_one_module_and_all_exist():
    is_private = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]").match
    for name, tree in FILES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom | ast.Import):
                module = getattr(node, "module", None)
                assert not any(is_private(".".join(filter(None, (module, each.name)))) for each in node.names), name
            assert not (isinstance(node, ast.Attribute) and is_private(ast.unparse(node))), (name, ast.unparse(node))
    for device_type in ("cpu", "cuda"):
        private.check(device_type)


def test_few_files_outside_the_back_ends_ask_what_the_device_is():
    asking = re.compile(r"device\w*\.type\b|\.is_(cuda|cpu|xpu)\b")
    found = [name for name, tree in FILES.items() if "backends/" not in name and asking.search(ast.unparse(tree))]
    assert 0 < len(found) <= 4, found


def state_in(tree):
    """Names that are assigned anew, containers that start empty, and objects with a lower-case name."""
    yield from (name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            is_made = isinstance(node.value, ast.Call) and not CONSTANT.fullmatch(ast.unparse(node.value.func))
            if ast.unparse(node.value) in ("{}", "[]", "None") or (is_made and name.islower()):
                yield name


def test_all_process_wide_state_is_listed_in_the_manual():
    manual = (ROOT / "docs" / "internals" / "architecture.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`([\w/]+\.py)`", manual.partition("## Process-wide state")[2].partition("\n## ")[0]))
    assert {name for name, tree in FILES.items() if any(state_in(tree))} <= listed <= set(FILES)


@pytest.mark.interpreted
def test_a_steady_block_call_enters_few_functions():
    model, x, entered = seeded(Stack(Residual())), noise(5, 64), set()
    runner = Runner(Host(), model, Setup(engine=Engine()))

    def note(frame, event, _):
        file = Path(frame.f_code.co_filename)
        # The interpreter stands for the graph.
        if (
            event == "call"
            and file.is_relative_to(ENGINE)
            and file.name not in ("execute.py", "numbers.py", "program.py")
        ):
            entered.add((file, frame.f_code))

    for step in range(8):
        with torch.no_grad(), runner.step("5", x.device):
            sys.setprofile(note if step == 7 else None)
            model(x)
            sys.setprofile(None)
    entered = {(file, code) for file, code in entered if file.name != "look_ahead.py" and code.co_name[0] != "<"}
    assert runner.summary.graph_calls == 8
    assert 0 < len(entered) <= 12 and len({file for file, _ in entered}) <= 6 or not versions.RELIABLE, entered


@pytest.mark.interpreted
def test_two_engines_share_nothing():
    first, second, model, x = Engine(), Engine(), seeded(Stack(Residual(), Residual())), noise(5, 64)
    untouched = second.status()

    def sample(engine):
        before = engine.stats.counters()
        with Runner(Host(), model, Setup(engine=engine)).step("5", x.device):
            result = model(x)
        torch.testing.assert_close(result, model(x))
        return {name: count - before[name] for name, count in engine.stats.counters().items()}

    with counted() as default_rose:
        assert sample(first)["graph_calls"] == 2
        assert second.status() | {"disk": None} == untouched | {"disk": None} and not second.state_of(model).used
        assert sample(second)["traces"] == 1
        assert first.free()["graphs"] == 1 and second.graphs.count() == 1
        rose = sample(second)
        assert (rose["graph_calls"], rose["traces"], rose["disk_loads"]) == (2, 0, 0)
    assert not any(default_rose.values())
