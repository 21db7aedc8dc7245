"""Blocks that only pass their labels along share a trace. Any that can tell one label from another has its own."""

import logging.handlers

import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.scripted import scripted
from devkit.toys import counted, last_reason, noise
from kiln.engine.trace import labels
from kiln.engine.trace.host import Host

pytestmark = pytest.mark.interpreted

SOURCE = """
import builtins, copy, logging, numbers
class Block(Base):
    def forward(self, x, options):
        extra = {{}}
        for key in ('index', 'place'):
            extra[key] = options[key]
        index, (side, number), empty = extra['index'], extra['place'], {{}}
        key, scale = (side, number, index), 1
{statements}
        return self.layer(x) * scale

ZERO, IN, TABLE, LOG = 0, 'in', {{('in', 0, 0): 3}}, []
IS_IN, KIND, LOGGER = 'in'.__eq__, type, logging.getLogger('later')
def kernel(x): return torch.from_numpy(np.sin(x.cpu().numpy())).to(x.device)
def advancing(x):
    x = kernel(x)
    OPTIONS['index'] += 1
    return x
def doubling(x, extra): LOG.append(extra['place']); return x.mul_(2) if extra['index'] == 2 else x * 1
def attempt(work):
    try:
        return work()
    except TypeError:
        return 1
@functools.cache
def cached(index): return index + 2
"""
PLACES = [(0, ("in", 0)), (1, ("in", 0)), (0, ("out", 1)), (2, ("out", 2))]
CARRYING = [
    "pass",
    "scale = 2 if key in empty else 3",
    "scale = 2 + (key not in empty and extra['place'] in empty)",
    "scale = 2 if index is None else 3",
    "scale = 2 if type(index) is int and type(side) is str and len(extra['place']) == 2 else 3",
    "options['last'] = [index, extra['place']]",
]
TELLING = [
    "scale = index + 2",
    "scale = 2.5 * index + 1",
    "scale = 2 if index else 3",
    "scale = 2 if side == 'in' else 3",
    "scale = 2 if 'in' == side else 3",
    "scale = 2 if extra['place'] == ('in', 0) else 3",
    "scale = 2 if index is ZERO else 3",
    "scale = 2 if extra['index'] is ZERO else 3",
    "scale = 2 if extra['index'] is 0 else 3",
    "scale = 2 if extra['place'][0] is IN else 3",
    "scale = 2 if extra['index'] is extra['place'][1] else 3",
    "scale = 2 if operator.is_(index, 0) else 3",
    "scale = 2 if isinstance(index, int) and index > 0 else 3",
    "scale = 2 if isinstance(index, numbers.Integral) and index > 0 else 3",
    "scale = 2 if 'in'.__eq__(side) is True else 3",
    "scale = 2 if IS_IN(side) else 3",
    "scale = 2 if getattr('in', '__eq__')(side) else 3",
    "scale = 2 if KIND(index) is int and index else 3",
    "scale = 2 if builtins.type(index) is int and index else 3",
    "scale = 2 + any(map(operator.is_, [index], [0]))",
    "scale = 2 if key in TABLE else 3",
    "scale = (key in empty) + TABLE.get(key, 2)",
    "table = {('in', 0, 0): 1}; scale = 2 if key in table else 3",
    "table = {('in', 0, 0): 1}; scale = 2 if key in (table if scale else empty) else 3",
    "scale = 2 if index in (0, 5) else 3",
    "scale = 2 if index in range(1) else 3",
    "scale = TABLE.get(key, 2)",
    "scale = 2 if key in empty else 3\nscale += TABLE.get(key, 2)",
    "other = empty\nscale = 2 + (other.update(TABLE) or key in empty)",
    "scale = 2 if key in empty else 3\nempty.update(TABLE)\nscale += key in empty",
    "scale = [2, 3, 4][index]",
    "scale = len(f'{side}{index}')",
    "scale = len('%s' % side)",
    "scale = len(side.upper())",
    "scale = attempt(lambda: len(''.join([side])))",
    "scale = attempt(lambda: 2 + (side in 'input'))",
    "scale = math.exp(index)",
    "scale = float(np.array([index, 1]).sum())",
    "scale = copy.deepcopy(index) + 2",
    "scale = cached(index)",
    "x = x + index",
    "x = torch.add(x, index)",
    "x = x.roll(index, 1)",
    "x = x + torch.tensor([index], device=x.device)",
    "match index:\n    case 0: scale = 2",
    "try:\n    scale = index + 2\nexcept BaseException:\n    pass",
]


def at_each_place(statements, monkeypatch):
    """Asserts that graphs give what the host does, and returns the counts."""
    monkeypatch.setattr(Host, "labels", frozenset({"index", "place"}))
    # Nothing but the guard stands between a label and a wrong result.
    monkeypatch.setenv("KILN_AUDIT", "off")
    monkeypatch.setattr("kiln.engine.runtime.audit._first_comparison", lambda *_, **__: None)
    source = SOURCE.format(statements="\n".join(" " * 8 + line for line in statements.splitlines()))

    def outcome(script, run, index, place):
        options = vars(script.module)["OPTIONS"] = {"index": index, "place": place}
        options |= {
            name: vars(script.module)[name] for name in ("kernel", "advancing", "doubling") if name in statements
        }
        result = run(noise(2, 8), options)
        return result, options["index"], options.get("last"), list(script.module.LOG)

    with scripted(source) as mine, scripted(source) as theirs, counted() as rose:
        kiln.compile_module(mine.model, options={"sizes": "per-resolution"})
        for place in PLACES:
            actual, expected = outcome(mine, mine.model, *place), outcome(theirs, theirs.eager, *place)
            assert relative_error(actual[0], expected[0]) < 1e-5 and actual[1:] == expected[1:]
    return rose


@pytest.mark.parametrize("statements", CARRYING)
def test_blocks_that_only_carry_their_labels_share_a_trace(statements, monkeypatch):
    rose = at_each_place(statements, monkeypatch)
    assert (rose["traces"], rose["graph_calls"]) == (1, 2 * len(PLACES))


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:NotImplemented")
@pytest.mark.parametrize("statements", TELLING)
def test_a_block_that_can_tell_its_labels_gets_the_real_ones(statements, monkeypatch):
    rose = at_each_place(statements, monkeypatch)
    assert rose["traces"] >= len(PLACES) and rose["graph_calls"] >= 4, last_reason()


def test_a_kernel_is_called_from_a_shared_trace(monkeypatch):
    rose = at_each_place("x = options['kernel'](x)", monkeypatch)
    assert (rose["traces"], rose["graph_calls"], rose["call_outs"]) == (1, 8, 8), last_reason()


@pytest.mark.parametrize("given", ["extra", "options"])
def test_a_patch_that_writes_into_the_input_of_one_block_alone(given, monkeypatch):
    rose = at_each_place(f"h = self.layer(x); x = options['doubling'](x, {given}) + h", monkeypatch)
    assert (rose["graph_calls"], rose["call_outs"]) == (8, 8), last_reason()


def test_a_label_that_foreign_code_changes_is_not_changed_in_the_blocks_copy(monkeypatch):
    rose = at_each_place("x = options['advancing'](self.layer(x)); options['last'] = index", monkeypatch)
    assert rose["traces"] and "changes what the rest of the block reads" in last_reason()


def test_a_stand_in_that_outlives_its_trace_is_harmless(monkeypatch):
    logger, handler = logging.Logger("later"), logging.handlers.BufferingHandler(100)
    logger.addHandler(handler)
    monkeypatch.setitem(logging.root.manager.loggerDict, "later", logger)
    rose = at_each_place("LOGGER.error('%s %s', index, side)", monkeypatch)
    assert (rose["traces"], rose["graph_calls"]) == (1, 8)
    (record,) = (each for each in handler.buffer if type(each.args[0]) is labels.Label)
    assert "label" in record.getMessage()
    assert not any(torch.is_tensor(each) or hasattr(each, "data") for each in record.args)
