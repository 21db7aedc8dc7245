"""Whatever a block reads besides its weights and arguments, and however it gets there, a change is followed."""

import pytest
import torch

import kiln
from devkit.scripted import scripted
from devkit.toys import counted, last_reason, noise

pytestmark = pytest.mark.interpreted


@pytest.fixture(autouse=True)
def _guard_alone(monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")


def gain(setup, expression, change, init="pass"):
    block = f"""
class Block(Base):
    def __init__(self):
        super().__init__()
        {init}
    def forward(self, x):
        return self.layer(x) * ({expression})
"""
    return setup + block, change


def body(setup, statements, change):
    lines = "".join(f"        {line}\n" for line in statements.splitlines())
    return f"{setup}\nclass Block(Base):\n    def forward(self, x):\n{lines}", change


DOUBLED_LINEAR = "linear = F.linear; patch(F, 'linear', lambda *args: linear(*args) * 2)"
CALLABLE = "class Scale:\n    def __call__(self): return 1.5\n"
FOLLOWED = {
    # Kinds of value
    "dict subclass": gain("class D(dict): __getattr__ = dict.get\nG = D(k=1.5)", "G.k", "G['k'] = 2.5"),
    "list subclass": gain("class L(list): pass\nG = L([1.5])", "G[0]", "G[0] = 2.5"),
    "default dict": gain("G = collections.defaultdict(float, k=1.5)", "G['k']", "G['k'] = 2.5"),
    "user dict": gain("G = collections.UserDict(k=1.5)", "G['k']", "G['k'] = 2.5"),
    "chain map": gain("A = {}; G = collections.ChainMap(A, {'k': 1.5})", "G['k']", "A['k'] = 2.5"),
    "mapping proxy": gain("A = {'k': 1.5}; G = types.MappingProxyType(A)", "G['k']", "A['k'] = 2.5"),
    "deque": gain("G = collections.deque([1.5])", "G[-1]", "G.append(2.5)"),
    "set": gain("G = {'a'}", "1.5 + ('b' in G)", "G.add('b')"),
    "set that has shrunk": gain("G = set(range(99)); G -= set(range(90))", "1.5 + (1 in G)", "G.add(1)"),
    "own getattribute": gain(
        "class C:\n    k = 1.5\n    def __getattribute__(s, n): return object.__getattribute__(s, n)",
        "self.c.k",
        "C.k = 2.5",
        "self.c = C()",
    ),
    "long list": gain("G = [1.5] * 5000", "G[77]", "G[77] = 2.5"),
    "order of a dict": gain("G = {'a': 1.5, 'b': 2.5}", "next(iter(G.values()))", "G['a'] = G.pop('a')"),
    "deep nest": gain(
        "G = [[[[[[[Thing(k=[1.5])]]]]]]]", "G[0][0][0][0][0][0][0].k[0]", "G[0][0][0][0][0][0][0].k[0] = 2.5"
    ),
    "slots": gain("class S: __slots__ = ('k',)\nG = S(); G.k = 1.5", "G.k", "G.k = 2.5"),
    "named tuple": gain("P = collections.namedtuple('P', 'k'); G = P([1.5])", "G.k[0]", "G.k[0] = 2.5"),
    "numpy scalar": gain("G = np.int64(1)", "1.5 if G < 5 else 2.5", "G = np.int64(7)"),
    "numpy function": gain("G = np.floor", "float(G(1.5))", "G = np.ceil"),
    "torch operator": body("G = torch.ops.aten.mul", "return G(self.layer(x), 1.5)", "G = torch.ops.aten.add"),
    "tensor method": body("G = torch.Tensor.sin", "return G(self.layer(x))", "G = torch.Tensor.cos"),
    "bound native method": gain("A = {'k': 1.5}; get = A.get", "get('k')", "A['k'] = 2.5"),
    "weak reference": gain("A = Thing(k=1.5); G = weakref.ref(A)", "G().k", "A.k = 2.5"),
    "thread local": gain("G = threading.local()", "getattr(G, 'k', 1.5)", "G.k = 2.5"),
    "enum's attribute": gain("E = enum.Enum('E', 'a b'); E.a.k = 1.5", "self.mode.k", "E.a.k = 2.5", "self.mode = E.a"),
    "shape of a global tensor": gain("G = torch.ones(2)", "G.shape[0]", "G = torch.ones(3)"),
    "sign of zero": gain("G = 0.0", "math.copysign(1.5, G)", "G = -0.0"),
    "type in a tuple": gain("G = (1,)", "1.5 + isinstance(G[0], float)", "G = (1.0,)"),
    "type in a dict": gain("G = {'k': 1}", "1.5 + (G['k'] is True)", "G['k'] = True"),
    "under a lock": body("L = threading.Lock(); G = 1.5", "with L:\n    return self.layer(x) * G", "G = 2.5"),
    "enum's value": gain("class E(enum.Enum): A = {'k': 1.5}", "E.A.value['k']", "E.A.value['k'] = 2.5"),
    "enum's members": gain("E = enum.Enum('E', 'a'); E.a.k = 1.5", "sum(e.k for e in E)", "E.a.k = 2.5"),
    "text with attributes": gain("class S(str): pass\nG, H = S(), S(); G.k, H.k = 1.5, 2.5", "G.k", "G = H"),
    "type in a long list": gain("G = [1] * 40", "1.5 + isinstance(G[0], float)", "G[0] = 1.0"),
    "logger's level": gain(
        "import logging; L = logging.Logger('a', 20)", "1.5 + L.isEnabledFor(10)", "L.setLevel(10); L._cache.clear()"
    ),
    # Ways to reach one
    "format string": gain("class C: k = 1.5", "float('{0.k}'.format(C))", "C.k = 2.5"),
    "class's name": gain("", "len(type(self).__name__)", "Block.__name__ = 'B'"),
    "abstract class": gain("import abc\nclass A(abc.ABC): pass", "1.5 + isinstance(self, A)", "A.register(Base)"),
    "type of a type": gain("K = False", "1.5 + (type(Base) is type and K)", "K = True"),
    "version and a failed import": body(
        "K = 1.5",
        "try: import kiln_absent\nexcept ImportError: k = K * (sys.version_info >= (3,))\nreturn self.layer(x) * k",
        "K = 2.5",
    ),
    "property over a weight": gain("", "1", "patch(nn.Linear, 'bias', property(lambda s: s._parameters['bias'] * 2))"),
    "attribute over a weight": gain("", "1", "for b in blocks: vars(b.layer)['bias'] = b.layer.bias * 2"),
    "tied weights": gain(
        "",
        "len(list(self.parameters()))",
        "for b in blocks: b.w = b.layer.bias",
        "self.w = nn.Parameter(torch.ones(8))",
    ),
    "closure behind no_grad": gain(
        "def make(s):\n    return torch.no_grad()(lambda: s['k'])\nS = {'k': 1.5}; f = make(S)", "f()", "S['k'] = 2.5"
    ),
    "closure behind a context manager": body(
        "def make(s):\n    @contextlib.contextmanager\n    def c(): yield s[0]\n    return c\nS = [1.5]; c = make(S)",
        "with c() as k:\n    return self.layer(x) * k",
        "S[0] = 2.5",
    ),
    "rebound closure": gain(
        "def make(k):\n    def put(v):\n        nonlocal k; k = v\n    return (lambda: k), put\nf, put = make(1.5)",
        "f()",
        "put(2.5)",
    ),
    "closure in a table": gain(
        "def make(s): return lambda: s[0]\nS = [1.5]; G = {'f': make(S)}", "G['f']()", "S[0] = 2.5"
    ),
    "cached function": gain("K = 1.5\nf = functools.cache(lambda: K)", "f()", "K = 2.5; f.cache_clear(); f()"),
    "cached object": gain("f = functools.lru_cache(lambda n: Thing(k=1.5))", "f(1).k", "f(1).k = 2.5"),
    "defaults": gain("def f(k=1.5): return k", "f()", "f.__defaults__ = (2.5,)"),
    "keyword defaults": gain("def f(*, k=1.5): return k", "f()", "f.__kwdefaults__['k'] = 2.5"),
    "reloaded code": gain("def f(): return 1.5", "f()", "f.__code__ = (lambda: 2.5).__code__"),
    "function's attribute": gain("def f(): pass\nf.k = 1.5", "f.k", "f.k = 2.5"),
    "partial": gain("f = functools.partial(lambda k: k, k=1.5)", "f()", "f.keywords['k'] = 2.5"),
    "local import": body("", "import torch.nn.functional as G\nreturn G.linear(x, self.layer.weight)", DOUBLED_LINEAR),
    "local from import": body("", "from torch import sin\nreturn sin(self.layer(x))", "patch(torch, 'sin', torch.cos)"),
    "standard library": gain("", "math.e", "patch(math, 'e', 1.5)"),
    "shadowed builtin": gain("", "abs(-1.5)", "abs = lambda k: 2.5"),
    "added builtin": gain("import builtins; patch(builtins, 'K', 1.5)", "K", "builtins.K = 2.5"),
    "globals": gain("", "globals().get('K', 1.5)", "K = 2.5"),
    "computed name": gain("class C: k_1 = [1.5]", "getattr(C, f'k_{1}')[0]", "C.k_1[0] = 2.5"),
    "computed name in torch": body(
        "N = 'sin'", "return getattr(torch, N)(self.layer(x))", "patch(torch, 'sin', torch.cos)"
    ),
    "vars of a class": gain("class C: pass", "vars(C).get('k', 1.5)", "C.k = 2.5"),
    "dict of a module": gain("M = types.ModuleType('m')", "M.__dict__.get('k', 1.5)", "M.k = 2.5"),
    "module's getattr": gain("M = types.ModuleType('m'); K = 1.5; M.__getattr__ = lambda n: K", "M.k", "K = 2.5"),
    "module in a layer": gain("M = types.ModuleType('m'); M.k = 1.5", "self.m.k", "M.k = 2.5", "self.m = M"),
    "class through type": gain("Base.k = 1.5", "type(self).k", "Block.k = 2.5"),
    "class through __class__": gain("Base.k = 1.5", "self.__class__.k", "Block.k = 2.5"),
    "class through super": gain("Base.k = 1.5", "super().k", "Base.k = 2.5"),
    "class method": gain("class C:\n    k = 1.5\n    @classmethod\n    def f(c): return c.k", "C.f()", "C.k = 2.5"),
    "property of a global": gain("K = 1.5\nclass C: k = property(lambda s: K)\nG = C()", "G.k", "K = 2.5"),
    "metaclass": gain("class M(type): k = 1.5\nclass C(metaclass=M): pass", "C.k", "M.k = 2.5"),
    "new object's class": gain(
        "@dataclasses.dataclass\nclass C: k: float = 1.5", "C().k", "C.__init__.__defaults__ = (2.5,)"
    ),
    "torch's switch": gain("", "1.5 + torch.backends.cudnn.benchmark", "enter(torch.backends.cudnn.flags(True, True))"),
    "torch's getter": gain("", "1.5 + torch.is_anomaly_enabled()", "enter(torch.autograd.set_detect_anomaly(True))"),
    "requires_grad": gain("", "1.5 + self.layer.weight.requires_grad", "blocks.requires_grad_(True)"),
    # Identity and absence
    "one of two globals": gain("A = Thing(k=1.5); B = A", "(A.k + [B][0].k) / 2", "B = Thing(k=2.5)"),
    "two attributes": gain(
        "",
        "1.5 + (self.a is self.b)",
        "each('a', Thing()); each('b', blocks[0].a)",
        "self.a, self.b = Thing(), Thing()",
    ),
    "two globals": gain("A, B = Thing(), Thing()", "1.5 + (A is B)", "B = A"),
    "table by object": gain("A, B = Thing(), Thing(); G = {A: 2.5}", "G.get(B, 1.5)", "B = A"),
    "table by type": gain("G = {}", "G.get(type(self.layer), 1.5)", "G[nn.Linear] = 2.5"),
    "table by a tensor's type": gain("G = {}", "G.get(type(self.layer.weight), 1.5)", "G[nn.Parameter] = 2.5"),
    "exact type": gain("class L(nn.Linear): pass", "1.5 + (type(self.layer) is L)", "blocks[0].layer.__class__ = L"),
    "absent in a class": gain("class C: pass", "getattr(C, 'k', 1.5)", "C.k = 2.5"),
    "absent in a base": gain("class A: pass\nclass C(A): pass", "1.5 + hasattr(C, 'k')", "A.k = 0"),
    "absent in an object's class": gain("G = Thing()", "getattr(G, 'k', 1.5)", "Thing.k = 2.5"),
    "absent global": body("", "try: k = K\nexcept NameError: k = 1.5\nreturn self.layer(x) * k", "K = 2.5"),
    "absent in a held class": body(
        "class C: pass", "c = C\ntry: k = c.k\nexcept AttributeError: k = 1.5\nreturn self.layer(x) * k", "C.k = 2.5"
    ),
    "truth of an object": gain("", "1.5 if self.a else 2.5", "Thing.__bool__ = lambda s: False", "self.a = Thing()"),
    # Replaced functions
    "torch's own call": (
        "class Block(Base):\n    def __init__(self):\n"
        "        super().__init__(); self.a = nn.MultiheadAttention(8, 2)\n"
        "    def forward(self, x): return self.a(x, x, x, need_weights=False)[0]",
        "f = F.scaled_dot_product_attention; patch(F, 'scaled_dot_product_attention', lambda *a: f(*a) * 2)",
    ),
    "under a torch function": body("", "return F.relu(self.layer(x))", "patch(torch, 'relu', torch.sin)"),
    "method of tensors": body("", "return self.layer(x).sin()", "patch(torch.Tensor, 'sin', torch.Tensor.cos)"),
    "operator of tensors": body("", "return self.layer(x) + 1", "patch(torch.Tensor, '__add__', torch.Tensor.sub)"),
    "call of an object": gain(
        CALLABLE + "old = Scale.__call__\ndef new(s): return 2.5\nScale.__call__ = new",
        "self.s()",
        "Scale.__call__ = old",
        "self.s = Scale()",
    ),
    "call in a subclass": gain(
        CALLABLE + "class S(Scale): pass", "self.s()", "S.__call__ = lambda s: 2.5", "self.s = S()"
    ),
    "call of a layer": gain("", "1", "patch(nn.Linear, '__call__', lambda s, x: s.forward(x) * 2)"),
    "inner call of a layer": gain("", "1", "patch(nn.Linear, '_call_impl', lambda s, x: s.forward(x) * 2)"),
    "method between the bases": (
        "class A(Base):\n    def k(self): return 1.5\nclass B(A): pass\n"
        "class Block(B):\n    def k(self): return super().k()\n"
        "    def forward(self, x): return self.layer(x) * self.k()",
        "B.k = lambda s: 2.5",
    ),
    "autograd function": body(
        "class A(torch.autograd.Function):\n    @staticmethod\n    def forward(c, x): return x * 1.5",
        "return A.apply(self.layer(x))",
        "A.forward = staticmethod(lambda c, x: x * 2.5)",
    ),
}
MODE = """
class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, f, types, args=(), kwargs=None):
        return f(*args, **kwargs or {}) * 2 if f is F.linear else f(*args, **kwargs or {})
"""
DISPATCH_MODE = """
class Mode(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, f, types, args=(), kwargs=None):
        return f(*args, **kwargs or {}) * 2 if f is torch.ops.aten.sin.default else f(*args, **kwargs or {})
"""
# Graphs serve these until the change, and the host after it.
GIVEN_UP = {
    "function mode": (*gain(MODE, "1", "enter(Mode())"), "torch function mode Mode"),
    "attribute on a weight": (
        *body(
            "",
            "try: k = self.layer.weight.k\nexcept AttributeError: k = 1.5\nreturn self.layer(x) * k",
            "for b in blocks: b.layer.weight.k = 2.5",
        ),
        "added to layer.weight",
    ),
    "attribute on all weights": (
        *gain("", "getattr(self.layer.weight, 'k', 1.5)", "patch(nn.Parameter, 'k', 2.5)"),
        "added to layer.weight",
    ),
    "method on all weights": (
        *body("", "return x + self.layer.bias.float()", "patch(nn.Parameter, 'float', lambda w: w.data * 2)"),
        "added to layer.bias",
    ),
    "is a global": (*gain("A = Thing()", "1.5 + (self.a is A)", "each('a', A)", "self.a = Thing()"), "also a global"),
    "among globals": (
        *gain("A = Thing()", "1.5 + (self.a in [A])", "each('a', A)", "self.a = Thing()"),
        "also a global",
    ),
}
REFUSED = {
    "too deep": (
        *gain(
            "G = A = [1.5]\nfor _ in range(40): G = [G]\ndef f(g): return g if type(g) is float else f(g[0])",
            "f(G)",
            "A[0] = 2.5",
        ),
        "levels deep",
    ),
    "array": (*gain("G = np.ones(1)", "float(G[0])", "G[0] = 2.5"), "G, a ndarray"),
    "array in a table": (*gain("G = {'a': np.ones(1)}", "float(G['a'][0])", "G['a'][0] = 2.5"), "G.a, a ndarray"),
    "event": (*gain("G = threading.Event()", "1.5 + G.is_set()", "G.set()"), "G, a Event"),
    "weak table": (
        *gain("A = Thing(); G = weakref.WeakValueDictionary()", "1.5 + len(G)", "G[1] = A"),
        "cannot be seen",
    ),
    "environment": (*gain("", "float(os.getenv('KILN_K', 1.5))", "patch(os, 'getenv', lambda *a: 2.5)"), "os.getenv"),
    "clock by a native call": (
        *gain("import time; f = functools.partial(time.time); K = 1.5", "K + 0 * f()", "K = 2.5"),
        "time.time",
    ),
    "eval": (*gain("K = 1.5", "eval('K')", "K = 2.5"), "eval"),
    "attrgetter": (*gain("class C: k = 1.5", "operator.attrgetter('k')(C)", "C.k = 2.5"), "attrgetter"),
    "getattr by another name": (*gain("class C: pass\ng = getattr", "g(C, 'k', 1.5)", "C.k = 2.5"), "another name"),
    "a function's globals": (*gain("def f(): pass\nK = 1.5", "f.__globals__['K']", "K = 2.5"), "__globals__"),
    "vars of a weight": (
        *gain("", "vars(self.layer.weight).get('k', 1.5)", "blocks[0].layer.weight.k = 2.5"),
        "all attributes",
    ),
    "registered with a library": (
        *gain("K = [1.5]\n@functools.singledispatch\ndef f(x): return K[0]", "f(1)", "f.register(int, lambda x: 2.5)"),
        "cannot be seen",
    ),
}


def follow(source, change):
    """The counters of the calls before the change and of those after it. Each result has to be eager's."""
    x, counters, results = noise(2, 8), [], []
    with scripted(source) as script:
        kiln.compile_module(script.model)
        for statements in ("pass", change):
            script.run(statements)
            with counted() as rise:
                results.append(script.eager(x))
                # Enough calls for the quick guards.
                for _ in range(4):
                    torch.testing.assert_close(script.model(x), results[-1])
            counters.append(rise)
    assert not torch.allclose(*results, atol=1e-3), "the change does nothing"
    return counters


@pytest.mark.parametrize("case", FOLLOWED)
def test_graphs_follow_a_change(case):
    for rise in follow(*FOLLOWED[case]):
        assert (rise["graph_calls"], rise["eager_calls"]) == (8, 0), last_reason()
        assert rise["traces"] <= 2


@pytest.mark.parametrize("case", GIVEN_UP)
def test_the_host_takes_over_after_a_change(case):
    source, change, reason = GIVEN_UP[case]
    before, after = follow(source, change)
    assert (before["graph_calls"], before["eager_calls"]) == (8, 0), last_reason()
    assert after["eager_calls"] >= 8
    assert any(reason in row["reason"] for row in kiln.status()["fallbacks"][-4:])


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_guarded_is_refused_with_its_reason(case):
    source, change, reason = REFUSED[case]
    before, _ = follow(source, change)
    assert before["eager_calls"] == 8
    assert any(reason in row["reason"] for row in kiln.status()["fallbacks"][-4:]), last_reason()


@pytest.mark.interpreted(False)
def test_a_dispatch_mode_that_changes_results_is_obeyed():
    before, after = follow(*body(DISPATCH_MODE, "return (x + self.layer.bias).sin()", "enter(Mode())"))
    assert (before["graph_calls"], after["eager_calls"]) == (8, 8)
    assert any("dispatch mode Mode" in row["reason"] for row in kiln.status()["fallbacks"][-4:])


def test_a_default_device_and_a_log_leave_a_block_compiled(caplog):
    setup = "import logging, warnings; LOG = logging.getLogger('a pack'); enter(torch.device('cpu')); K = 1.5"
    statements = "LOG.warning('called'); print('called'); warnings.warn('called')\nreturn self.layer(x) * K"
    with pytest.warns(UserWarning, match="called"):
        for rise in follow(*body(setup, statements, "K = 2.5")):
            assert (rise["graph_calls"], rise["eager_calls"]) == (8, 0), last_reason()


def test_lines_that_do_not_run_cost_no_graph():
    statements = "if K > 9:\n    G[0] = os.getpid()\nreturn self.layer(x) * K"
    for rise in follow(*body("G = np.ones(1); K = 1.5", statements, "K = 2.5")):
        assert (rise["graph_calls"], rise["eager_calls"]) == (8, 0), last_reason()


def test_a_trace_leaves_the_modules_names_as_they_were():
    source, _ = gain("f = functools.cache(lambda: 1.5)", "getattr(type(self), 'k', f()) + globals().get('K', 0)", "")
    with scripted(source) as script, counted() as rise:
        before = dict(vars(script.module))
        kiln.compile_module(script.model)(noise(2, 8))
        assert vars(script.module) == before
    assert rise["graph_calls"] == 2
