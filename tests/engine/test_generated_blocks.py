"""Seeded blocks that read state through random chains of holders, against eager after random changes."""

import random

import pytest
import torch

import kiln
from devkit.scripted import scripted
from devkit.toys import counted, last_reason, noise

pytestmark = pytest.mark.interpreted

HELPERS = """
class Table(dict): __getattr__ = dict.get
class Slots:
    __slots__ = ('v',)
    def __init__(self, v): self.v = v
class Computed:
    def __init__(self, v): self._v = v
    v = property(lambda self: self._v)
def closure(v): return lambda: v
def default(v): return lambda v=v: v
def module(v):
    made = types.ModuleType('made'); made.v = v
    return made
def tagged(v):
    def function(): pass
    function.v = v
    return function
def kind(v): return type('Kind', (type('Top', (), {'v': staticmethod(v) if callable(v) else v}),), {})
"""
# How to wrap a value, how to read it from the wrapper, and how to put another there.
HOLDERS = [
    ("[0, {}]", "{}[1]", "{0}[1] = {1}"),
    ("({},)", "{}[0]", None),
    ("dict(v={})", "{}['v']", "{0}['v'] = {1}"),
    ("dict(v={})", "{}.get('v')", "{0}.update(v={1})"),
    ("Table(v={})", "{}.v", "{0}['v'] = {1}"),
    ("collections.OrderedDict(v={})", "list({}.values())[0]", "{0}['v'] = {1}"),
    ("Thing(v={})", "{}.v", "{0}.v = {1}"),
    ("Thing(v={})", "getattr({}, 'v', None)", "{0}.v = {1}"),
    ("types.SimpleNamespace(v={})", "{}.v", "{0}.v = {1}"),
    ("Slots({})", "{}.v", "{0}.v = {1}"),
    ("Computed({})", "{}.v", "{0}._v = {1}"),
    ("closure({})", "{}()", "{0}.__closure__[0].cell_contents = {1}"),
    ("torch.no_grad()(closure({}))", "{}()", "{0}.__wrapped__.__closure__[0].cell_contents = {1}"),
    ("default({})", "{}()", "{0}.__defaults__ = ({1},)"),
    ("functools.partial(lambda v: v, v={})", "{}()", "{0}.keywords['v'] = {1}"),
    ("module({})", "{}.v", "{0}.v = {1}"),
    ("tagged({})", "{}.v", "{0}.v = {1}"),
    ("kind({})", "{}.v", "{0}.v = {1}"),
]
# Where the outermost holder lies: as the block names it, as a change does, and how it is put there.
ROOTS = [
    ("G{n}", "G{n}", "G{n} = {value}"),
    ("globals()['G{n}']", "G{n}", "G{n} = {value}"),
    ("self.g{n}", "blocks[0].g{n}", "each('g{n}', {value})"),
    ("type(self).g{n}[0]", "Block.g{n}[0]", "Block.g{n} = [{value}]"),
]


def wrapped(holders, number):
    value = repr(number)
    for wrap, _, _ in reversed(holders):
        value = wrap.format(value)
    return value


def unwrapped(holders, expression):
    for _, read, _ in holders:
        expression = read.format(expression)
    return expression


def compiled_share(seed):
    """Checks each result, and gives the share of the checks that graphs served alone."""
    chance = random.Random(seed)
    chains = [(chance.choice(ROOTS), chance.choices(HOLDERS, k=chance.randint(1, 4))) for _ in range(2)]
    gains = [unwrapped(holders, root[0].format(n=n)) for n, (root, holders) in enumerate(chains)]
    source = f"{HELPERS}\nclass Block(Base):\n    def forward(self, x): return self.layer(x) * {' * '.join(gains)}"
    changes = ["; ".join(root[2].format(n=n, value=wrapped(holders, 1.5)) for n, (root, holders) in enumerate(chains))]
    for number in (2.5, 3.5, 4.5):
        n = chance.randrange(len(chains))
        root, holders = chains[n]
        level = chance.randrange(len(holders))
        if put := holders[level][2]:
            changes.append(
                put.format(unwrapped(holders[:level], root[1].format(n=n)), wrapped(holders[level + 1 :], number))
            )
        else:
            changes.append(root[2].format(n=n, value=wrapped(holders, number)))
    x, served, results = noise(2, 8), 0, []
    with scripted(source) as script:
        kiln.compile_module(script.model)
        for change in changes:
            script.run(change)
            with counted() as rise:
                results.append(script.eager(x))
                for _ in range(4):
                    torch.testing.assert_close(script.model(x), results[-1], msg=f"{gains} after {change}")
            served += (rise["graph_calls"], rise["eager_calls"]) == (8, 0)
    assert not any(map(torch.allclose, results, results[1:]))
    return served / len(changes)


@pytest.mark.parametrize("first_seed", range(0, 100, 25))
def test_every_change_is_followed_and_most_blocks_are_compiled(monkeypatch, first_seed):
    monkeypatch.setenv("KILN_AUDIT", "off")
    shares = [compiled_share(seed) for seed in range(first_seed, first_seed + 25)]
    assert sum(shares) / len(shares) > 0.7, last_reason()
