"""A block that writes to state which outlives the call is the host's, and a trace adds and erases no write."""

import threading

import pytest
import torch

import kiln
from devkit.scripted import scripted
from devkit.toys import counted, last_reason, noise

pytestmark = pytest.mark.interpreted

SOURCE = """
{setup}
class Block(Base):
    def __init__(self):
        super().__init__()
        self.space, self.seen, self.f = types.SimpleNamespace(n=0), set(), functools.partial(dict, n=0)
        self.options, self.kinds, self.add = Options(n=0), [Thing], list.append
    def table(self): return G
    shared = property(table)
    def forward(self, x):
        {write}
        return self.layer(x) * 1.5
"""
OPTIONS = "class Options(dict): __getattr__, __setattr__ = dict.get, dict.__setitem__\n"
TABLE, LIST = "G = {'n': 0}", "G = []"
# What there is, what the block does, and where to look.
WRITES = {
    "item": (TABLE, "G['n'] += 1", "G"),
    "alias": (TABLE, "g = G; g['n'] += 1", "G"),
    "alias in a list": (TABLE, "tables = [G]\n        tables[0]['n'] += 1", "G"),
    "loop": (TABLE, "for g in [G]: g['n'] += 1", "G"),
    "result of a method": (TABLE, "self.table()['n'] += 1", "G"),
    "result of a property": (TABLE, "self.shared['n'] += 1", "G"),
    "either of two": (TABLE, "({} if x is None else G)['n'] += 1", "G"),
    "update": (TABLE, "G.update(n=G['n'] + 1)", "G"),
    "unbound method": (TABLE, "dict.__setitem__(G, 'n', G['n'] + 1)", "G"),
    "bound special method": (TABLE, "G.__setitem__('n', G['n'] + 1)", "G"),
    "append": (LIST, "G.append(1)", "G"),
    "append by another name": ("G = []; add = G.append", "add(1)", "G"),
    "plus": (LIST, "g = G\n        g += [1]", "G"),
    "pop": ("G = list(range(20))", "G.pop()", "G"),
    "deque": ("G = collections.deque()", "G.append(1)", "G"),
    "counter": ("G = collections.Counter()", "G.update('a')", "G"),
    "user dict": ("G = collections.UserDict(n=0)", "G.update(n=G['n'] + 1)", "G"),
    "iterator": ("import itertools; G = itertools.count()", "next(G)", "repr(G)"),
    "object": ("G = Thing(n=0)", "G.n += 1", "G.n"),
    "object's method": ("def up(s): s.n += 1\nThing.up = up; G = Thing(n=0)", "G.up()", "G.n"),
    "setattr": ("G = Thing(n=0)", "setattr(G, 'n', G.n + 1)", "G.n"),
    "closure": (
        "def make(n):\n    def up(by):\n        nonlocal n\n        n += by\n"
        "        return n\n    return up\nup = make(0)",
        "up(1)",
        "up(0)",
    ),
    "mutable default": ("def up(seen=[]): seen.append(1)", "up()", "up.__defaults__"),
    "function's attribute": ("def f(): pass\nf.n = 0", "f.n += 1", "f.n"),
    "globals": ("N = 0", "globals()['N'] = N + 1", "N"),
    "class": ("Base.n = 0", "type(self).n += 1", "Block.n"),
    "class's table": ("Base.t = {'n': 0}", "self.__class__.t['n'] += 1", "Block.t"),
    "class in a list": ("Thing.n = 0", "self.kinds[0].n += 1", "Thing.n"),
    "namespace": ("", "self.space.n += 1", "blocks[0].space"),
    "set": ("", "self.seen.add(len(self.seen))", "blocks[0].seen"),
    "partial": ("", "self.f.keywords['n'] += 1", "blocks[0].f()"),
    "dict's attribute": ("", "self.options.n += 1", "blocks[0].options"),
    "weight's attribute": ("", "self.layer.weight.tag = 1", "vars(blocks[0].layer.weight)"),
    "default dict": ("G = collections.defaultdict(list)", "G['a'].append(1)", "G"),
    "through map": (LIST, "list(map(G.append, [1]))", "G"),
    "a layer's writer, through map": (LIST, "list(map(self.add, [G], [1]))", "G"),
    "past the setter": ("", "object.__setattr__(self, 'n', getattr(self, 'n', 0) + 1)", "blocks[0].n"),
    "finally": (TABLE, "try: G['n'] += 2\n        finally: G['n'] -= 1", "G"),
    "finally, by a method": (LIST, "try: G.extend([1, 2])\n        finally: G.pop()", "G"),
    "handler of a refusal": (TABLE, "try: os.getpid()\n        except: G['n'] = 9", "G"),
    "exit after a refusal": (
        TABLE + "\nclass C(contextlib.nullcontext):\n    def __exit__(s, *a): G['n'] += 1",
        "with C(): os.getpid()",
        "G",
    ),
    "lock": ("G = threading.RLock()", "G.acquire(); os.getpid(); G.release()", "G._is_owned()"),
    "seed": ("", "torch.manual_seed(5)", "torch.initial_seed()"),
    "a tensor, kept": ("class D(dict): pass\nG = D()", "G['x'] = x", "G['x'].tolist()"),
}


@pytest.mark.parametrize("case", WRITES)
def test_state_ends_as_without_kiln(case):
    setup, write, state = WRITES[case]
    source, x = SOURCE.format(setup=OPTIONS + setup, write=write), noise(2, 8)
    with scripted(source) as plain, scripted(source) as compiled, counted() as rise:
        kiln.compile_module(compiled.model)
        for _ in range(3):
            torch.testing.assert_close(compiled.model(x), plain.model(x))
            assert compiled.value(state) == plain.value(state)
    assert rise["eager_calls"] == 6


@pytest.mark.parametrize(
    "write",
    [
        "out = {}; out['k'] = G['n']",
        "y = x.clone()\n        y[0] = G['n']\n        y += G['n']",
        "t = Thing()\n        t.k = G['n']",
        "n = 0\n        def up():\n            nonlocal n\n            n += 1\n        up()",
        "copy = G.copy()\n        copy['n'] += 1",
    ],
)
def test_writes_to_a_calls_own_objects_are_compiled(write):
    with scripted(SOURCE.format(setup=OPTIONS + TABLE, write=write)) as script, counted() as rise:
        torch.testing.assert_close(kiln.compile_module(script.model)(noise(2, 8)), script.eager(noise(2, 8)))
    assert (rise["graph_calls"], rise["eager_calls"]) == (2, 0), last_reason()


def test_an_argument_that_is_also_a_global_shows_its_writes():
    source = """
    G = {'k': 1.5}
    class Block(Base):
        def forward(self, x, options):
            options['k'] = 2.5
            return self.layer(x) * G['k']
    """
    with scripted(source) as script:
        model, x = kiln.compile_module(script.model), noise(2, 8)
        for is_global, graph_calls in ((False, 2), (True, 0)):
            with counted() as rise:
                result = model(x, script.module.G if is_global else {})
            torch.testing.assert_close(result, script.eager(x, {}))
            assert rise["eager_calls"] == 2 - graph_calls


def test_a_proxy_is_no_news_to_its_classes_registry():
    source = SOURCE.format(setup=OPTIONS + "G = []; Base.__init_subclass__ = classmethod(G.append)", write="pass")
    with scripted(source) as script, counted() as rise:
        kiln.compile_module(script.model)(noise(2, 8))
    assert (len(script.module.G), rise["graph_calls"]) == (1, 2)


def test_another_threads_writes_during_a_trace_stay():
    with scripted(
        SOURCE.format(setup=OPTIONS + "G = {'n': 0}; T = Thing(n=0)", write="G['n'], [T], self.late")
    ) as script:
        written = []

        def write():
            script.module.G[len(written)] = script.module.T.n = len(written)
            written.append(len(written))

        def late(self, name):
            # The trace has the real block compute this, after it has seen the table.
            if name != "late":
                return torch.nn.Module.__getattr__(self, name)
            thread = threading.Thread(target=write)
            thread.start()
            return thread.join()

        script.module.Block.__getattr__ = late
        with counted() as rise:
            kiln.compile_module(script.model)(noise(2, 8))
    assert rise["traces"] >= 1
    assert list(script.module.G) == ["n", *written]
    assert script.module.T.n == written[-1]
