"""Foreign code inside blocks: traced through if it is pure, and otherwise called exactly as the host would call it."""

import gc
import textwrap
import weakref

import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.scripted import scripted
from devkit.toys import counted, last_reason, noise
from kiln.engine.runtime.execution import Compiled
from kiln.engine.trace.host import Host
from kiln.engine.trace.tracer import trace

pytestmark = pytest.mark.interpreted

SOURCE = """
class Block(Base):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)
    def forward(self, x, options):
        y = self.layer(x)
        half = y[:, :4]
        for patch in options.get('patches', ()):
            result = patch(y, options)
            y = y if result is None else result
        y += half.mean()
        return x + self.out(y) / 4

LOG, options = [], {}
def use(*patches): options['patches'] = list(patches)
def hook(function): [b.layer.register_forward_hook(function) for b in blocks]
def pre_hook(function): [b.layer.register_forward_pre_hook(function) for b in blocks]
def note(y): LOG.append(y.clone()); return len(LOG)
def kernel(y): return torch.from_numpy(np.sin(y.cpu().numpy())).to(y.device)
def scaled(strength, offset=0): return lambda y, options: y * strength + offset
def replace(module, wrap): module.forward = wrap(module.forward)
"""
PURE = {
    "closure": "use(scaled(0.5, torch.ones(8, device=blocks[0].out.bias.device)))",
    "two closures": "use(scaled(0.5), scaled(1.5, 1))",
    "object": "class P(Thing):\n def __call__(s, y, o): return y * s.k\nuse(P(k=1.5))",
    "method": "class P(Thing):\n def run(s, y, o): return y * s.k\nuse(P(k=1.5).run)",
    "partial": "use(functools.partial(lambda k, y, o: y * k, 1.5))",
    "module": "import copy; m = copy.deepcopy(blocks[0].out); use((lambda m: lambda y, o: m(y))(m))",
    "no_grad": "use(torch.no_grad()(scaled(1.5)))",
    "in place": "use(lambda y, o: y.mul_(2))",
    "a signature": (
        "import inspect\ndef f(y: torch.Tensor, k: float = 2) -> torch.Tensor: return y * k\n"
        "use(lambda y, o: f(y, len(inspect.signature(f).parameters)))"
    ),
    "questions about types": (
        "def p(y, o):\n wide = torch.promote_types(torch.result_type(y, 2), torch.float64)\n"
        " return (y.to(wide) * (2 + torch.can_cast(wide, torch.int8))).to(y.dtype)\nuse(p)"
    ),
    "hook": "hook(lambda m, args, y: y * 2)",
    "a setting": "def h(m, args, y): m.k = 2.5; return y * m.k\nhook(h)",
    "hook before": "pre_hook(lambda m, args: (args[0] * 2,))",
    "layer's forward": "for b in blocks: replace(b.layer, lambda f: lambda x: f(x) * 2)",
    "block's forward": "for b in blocks: replace(b, lambda f: lambda x, o: f(x * 2, o) * 2)",
}
# With the number of call-outs in each block call.
CALLED = {
    "kernel": (1, "use(lambda y, o: kernel(y))"),
    "list": (1, "use(lambda y, o: y * note(y))"),
    "counter": (1, "class P(Thing):\n def __call__(s, y, o): s.n += 1; return y * s.n\nuse(P(n=0))"),
    "nonlocal": (1, "def make(n):\n def p(y, o):\n  nonlocal n; n += 1; return y * n\n return p\nuse(make(0))"),
    "nested nonlocal": (
        1,
        "def f(n):\n def p(y, o):\n  def up():\n   nonlocal n; n += 1\n  up(); return y * n\n return p\nuse(f(0))",
    ),
    "own list": (1, "use((lambda seen: lambda y, o: (seen.append(1), y * len(seen))[1])([]))"),
    "function's attribute": (1, "def p(y, o): p.n += 1; return y * p.n\np.n = 0; use(p)"),
    "values": (1, "use(lambda y, o: y * 2 if y.sum() > 0 else -y)"),
    "random": (1, "torch.manual_seed(0); use(lambda y, o: y + torch.rand_like(y))"),
    "two": (2, "use(lambda y, o: y * note(y), scaled(0.5), lambda y, o: y / note(y))"),
    "twice": (2, "p = lambda y, o: y + note(y); use(p, p)"),
    "a call-out inside one": (1, "options['f'] = lambda y: y * note(y); use(lambda y, o: o['f'](y) * note(y))"),
    "own route": (0, "blocks[1].__class__ = type('B', (Block,), {'__call__': lambda *a: Block.forward(*a) * 2})"),
    "an error that is caught": (
        1,
        "def k(y):\n if note(y) % 3: raise KeyError(1)\n return y * 2\noptions['k'] = k\n"
        "def p(y, o):\n try: return o['k'](y)\n except KeyError: return y * 3\nuse(p)",
    ),
    "only looks": (1, "def p(y, o): note(y)\nuse(p)"),
    "gives its argument": (1, "def p(y, o): note(y); return y\nuse(p)"),
    "writes": (1, "def p(y, o): y *= 1 + note(y)\nuse(p)"),
    "writes from a later call on": (1, "def p(y, o):\n if note(y) > 3: return y.mul_(2)\nuse(p)"),
    "keeps its argument": (1, "hook(lambda m, args, y: LOG.append(y.detach()))"),
    "keeps its result": (1, "def p(y, o): LOG.append(y + LOG[-1].mean() if LOG else -y); return LOG[-1]\nuse(p)"),
    "writes into what it kept": (
        2,
        "K = []; hook(lambda m, a, y: K.append(y)); use(lambda y, o: (K.pop().mul_(2), None)[1])",
    ),
    "a workspace": (
        2,
        "B = blocks[0].out.bias.new_zeros(6, 8); options['f'] = lambda y: B[:len(y)].copy_(y.sin() * note(y))\n"
        "use(lambda y, o: o['f'](y) * 2 + o['f'](y + 1))",
    ),
    "writes into a dict's tensor": (
        1,
        "options['f'] = lambda d: d['y'].mul_(1 + note(d['y'])).sum(); use(lambda y, o: y + o['f']({'y': y}))",
    ),
    "edits a dict": (
        1,
        "def f(d): d['y'] = note(d['x']) * d.pop('x'); return d\n"
        "options['f'] = f; use(lambda y, o: o['f']({'x': y})['y'])",
    ),
    "under autocast": (
        1,
        "options['f'] = lambda y: (y @ y.t() @ y).float() / note(y)\n"
        "def p(y, o):\n with torch.autocast(y.device.type, torch.bfloat16): return o['f'](y)\nuse(p)",
    ),
    "for some calls": (1, "use(lambda y, o: y * 2 if note(y) % 3 else None)"),
    "other strides": (1, "use(lambda y, o: y.t().contiguous().t() if note(y) % 3 else y * 2)"),
    "hook": (1, "hook(lambda m, args, y: y * note(y))"),
    "hook on the input": (1, "def h(m, args): args[0].mul_(1 + note(args[0]) / 10)\npre_hook(h)"),
    "on the layer": (1, "def h(m, args, y): m.n = getattr(m, 'n', 1) + 1; return y * m.n\nhook(h)"),
    "layer's forward": (1, "for b in blocks: replace(b.layer, lambda f: lambda x: f(x) * note(x))"),
    "disabled": (1, "use(torch.compiler.disable(lambda y, o: y * note(y)))"),
    "edits a dataclass": (
        1,
        "@dataclasses.dataclass\nclass Box: y: object\ndef f(box): box.y = box.y * note(box.y) * 3\noptions['f'] = f\n"
        "def p(y, o): o['f'](box := Box(y)); return box.y\nuse(p)",
    ),
    "a view": (1, "def p(y, o): note(y); return y[:]\nuse(p, lambda y, o: y * 1)"),
    "an operator that calls it too": (
        1,
        "def f(y): return y * float(y.abs().max())\noptions['f'] = f\n"
        "op = torch.library.custom_op(__name__ + '::op', f, mutates_args=(), schema='(Tensor y) -> Tensor')\n"
        "op.register_fake(torch.empty_like); use(lambda y, o: o['f'](op(y) + 1))",
    ),
    "hands a list back": (
        1,
        "options['f'] = lambda d: d | {'y': d['y'] * note(d['y'])}\n"
        "def p(y, o): y = o['f']({'y': y, 'seen': (seen := [])})['y']; seen.append(1); return y\nuse(p)",
    ),
    "wraps the block": (0, "for b in blocks: replace(b, lambda f: lambda x, o: f(x * note(x), o))"),
}
# A patch that could be traced reads what a call-out changes.
SHARING = {
    "shared state": "S = Thing(n=1.0)\ndef p(y, o): S.n += note(y)\nuse(lambda y, o: y * S.n, p, lambda y, o: y / S.n)",
    "shared list": "S = []\ndef p(y, o): S.append(note(y))\nuse(lambda y, o: y * (1 + len(S)), p)",
    "shared tensor": "T = blocks[0].out.bias + 1\ndef p(y, o): T.add_(note(y) / 9)\nuse(scaled(1.0, T), p)",
    "later": "S = {'k': 1.5}\ndef p(y, o): S['k'] += note(y) // 5\nuse(lambda y, o: y * S['k'], p)",
}
# The host has to finish these calls, since the rest of the block would not see what has changed.
CHANGING = {
    "weights": "pre_hook(lambda m, a: (note(m.weight.mul_(2)), a)[1]); hook(lambda m, a, y: (m.weight.div_(2), y)[1])",
    "data": "def h(m, a, y): m.weight.data = m.weight.data * (1 + note(y) / 10)\nhook(h)",
    "a layer that it names": "m = blocks[0].layer\ndef p(y, o): m.weight.mul_(1 + note(y) / 10)\nuse(p)",
    "data, later": "def h(m, a, y):\n if note(y) > 4: m.weight.data = m.weight * 2\nhook(h)",
    "a tag": "def p(y, o): r = y * note(y); r.k = 2; return r\nuse(p, lambda y, o: y * getattr(y, 'k', 1))",
    "reshapes": "def p(y, o): note(y); y.unsqueeze_(0)\nuse(p, lambda y, o: y[0])",
    "attribute": "def h(m, a, y): m.bias = nn.Parameter(m.bias * (1 + note(y) // 3))\nhook(h)",
    "options": "def p(y, o): o['patches'] = [p, *[scaled(2.0)] * (note(y) % 2)]\nuse(p)",
    "a tag, later": "def p(y, o):\n if note(y) > 4: y.k = 2\nuse(p, lambda y, o: y * getattr(y, 'k', 1))",
    "other memory, later": "def p(y, o):\n if note(y) > 4: y.data = y * 2\nuse(p)",
    "a view beside its base": "def p(y, o): note(y); return y[:]\nuse(p)",
    "a list, later": (
        "options['f'] = lambda d: note(d[0]) > 4 and d.append(-d[0])\nuse(lambda y, o: (o['f'](d := [y]), d[-1])[1])"
    ),
    "an object with slots": (
        "@dataclasses.dataclass(slots=True)\nclass Box: y: object\ndef f(box): box.y = box.y * note(box.y) * 3\n"
        "options['f'] = f; Block.forward = lambda self, x, o: (o['f'](box := Box(self.layer(x))), box.y)[1]"
    ),
    "a list that it has kept": (
        "K = []; options.update(f=lambda d: K.append(d), g=lambda y: y * len(K[-1]) * note(y))\n"
        "Block.forward = lambda self, x, o: (o['f'](d := [x]), d.append(1), o['g'](self.layer(x)))[2]"
    ),
    "writes into the block's input later": (
        "X = []; [b.register_forward_pre_hook(lambda m, a: X.append(a[0])) for b in blocks]\n"
        "def p(y, o):\n if note(y) <= 5: return y * 2\n X[-1].mul_(3); return y.t().contiguous().t()\nuse(p)"
    ),
    "writes into a weight later": "def h(m, a, y):\n if note(y) > 4: m.weight.mul_(2); return y * 1\nhook(h)",
    "a list in a result that it has kept": (
        "K = []; options.update(f=lambda d: K.append([d]) or K[-1], g=lambda y: y * len(K[-1][0]) * note(y))\n"
        "Block.forward = lambda self, x, o: (o['f'](d := [x]), d.append(1), o['g'](self.layer(x)))[2]"
    ),
    "a dict that an object has kept": (
        "K = Thing(); options.update(f=lambda d: setattr(K, 'd', d), g=lambda y: y * len(K.d) * note(y))\n"
        "Block.forward = lambda self, x, o: (o['f'](d := {0: x}), d.update(a=1), o['g'](self.layer(x)))[2]"
    ),
    "an object for a result": "use(lambda y, o: Thing(y=y * note(y)), lambda thing, o: thing.y)",
}


def run(setup, compiled, rows=(4, 4, 4, 6), **options):
    with scripted(SOURCE) as script, counted() as rose:
        script.run(textwrap.dedent(setup))
        model = kiln.compile_module(script.model, options=options) if compiled else script.model
        results = [model(noise(count, 8, seed=seed), script.module.options) for seed, count in enumerate(rows)]
        settings = [torch.tensor(block.layer.k) for block in model.blocks if hasattr(block.layer, "k")]
        return [*results, *script.module.LOG, *settings], rose


def compared(setup, **options):
    expected, (actual, rose) = run(setup, False)[0], run(setup, True, **options)
    assert len(actual) == len(expected)
    assert max(map(relative_error, actual, expected)) < 1e-5
    assert relative_error(expected[0], run("", False)[0][0]) > 1e-2 or len(expected) > 4
    return rose


@pytest.mark.parametrize("name", PURE)
def test_pure_code_is_traced_through(name):
    rose = compared(PURE[name])
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (8, 0, 0), last_reason()


@pytest.mark.parametrize("audit", ["off", "all"])
@pytest.mark.parametrize("name", CALLED)
def test_other_code_is_called_as_in_eager(name, audit, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", audit)
    rose = compared(CALLED[name][1])
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (8, 0, 8 * CALLED[name][0]), last_reason()
    assert rose["audit_failures"] == 0 and (rose["audits"] > 0) == (audit == "all")


@pytest.mark.parametrize("name", SHARING)
def test_patches_that_share_state_are_all_called(name):
    rose = compared(SHARING[name])
    assert (rose["graph_calls"], rose["eager_calls"]) == (8, 0) and rose["call_outs"] > 8, last_reason()


@pytest.mark.parametrize("name", CHANGING)
def test_the_host_takes_over_without_calling_again(name):
    rose = compared(CHANGING[name])
    assert rose["eager_calls"] and rose["fallbacks"] and "may differ" not in last_reason()


@pytest.mark.interpreted(False)
@pytest.mark.parametrize("name", ["two", "writes", "hook on the input"])
def test_compiled_pieces_serve_any_size_and_come_back_from_the_disk(name):
    options = {"sizes": "any-size", "mode": "reduce-overhead"}
    compared(CALLED[name][1], **options)
    kiln.free_cache()
    rose = compared(CALLED[name][1], **options)
    assert (rose["graph_calls"], rose["eager_calls"], rose["compiles"], rose["disk_loads"]) == (8, 0, 0, 1)


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt", "torch.OutOfMemoryError"])
@pytest.mark.parametrize("at", [1, 4])
def test_a_call_outs_exception_passes_through_and_the_next_call_is_served(error, at):
    with scripted(SOURCE) as script:
        script.run(f"E = {error}('mine')\ndef p(y, o):\n if note(y) == {at}: raise E\n return y * 2\nuse(p)")
        model, x = kiln.compile_module(script.model), noise(4, 8)
        with torch.no_grad(), pytest.raises(type(script.module.E)) as raised:
            for _ in range(2):
                model(x, script.module.options)
        assert raised.value is script.module.E and len(script.module.LOG) == at
        with counted() as rose:
            model(x, script.module.options)
    assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (2, 0, 2)
    patch = weakref.ref(script.module.p)
    del script, model, raised
    kiln.free_cache()
    gc.collect()
    assert patch() is None


@pytest.mark.parametrize("failures, eager_calls", [((-1,), 0), ((-1, 1), 1)])
def test_a_retry_after_running_out_of_memory_calls_nothing_again(failures, eager_calls, monkeypatch):
    monkeypatch.setenv("KILN_AUDIT", "off")
    run_kernel, launches, setup, failing_at = Compiled.__call__, [], CALLED["two"][1], []
    compared(setup)

    def failing(*args):
        launches.append(args)
        if len(launches) in failing_at:
            raise torch.OutOfMemoryError("full")
        return run_kernel(*args)

    monkeypatch.setattr(Compiled, "__call__", failing)
    compared(setup)
    # In the piece between the last block call's two call-outs.
    failing_at += [2 * len(launches) + offset for offset in failures]
    rose = compared(setup)
    assert len(launches) >= max(failing_at) and rose["eager_calls"] == eager_calls


STRENGTHS = ["y * k", "y / k", "k - y", "y + k", "y.add(y.sin(), alpha=k)", "y.lerp(y.sin(), k)", "y.clamp(-k, k)"]
STRENGTHS += ["y.mul_(k)", "torch.where(y > k, y, -y)", "y.masked_fill(y > 0, k)", "y * (1 - k) + t"]
STRENGTHS += ["y / (y.norm() + k)", "y * ((y > 0) * k)", "y * int(k * 4)"]


@pytest.mark.parametrize("formula", STRENGTHS)
def test_another_strength_or_tensor_needs_no_new_graph_and_removing_the_patch_none_either(formula):
    with scripted(SOURCE + f"def make(k, t): return lambda y, o: {formula}") as script:
        model, x, module = kiln.compile_module(script.model), noise(4, 8), script.module
        for number, strength in enumerate((None, 0.5, 0.75, -1.25, None)):
            module.use(*[module.make(strength, noise(8, seed=number))] if strength else [])
            with counted() as rose:
                assert relative_error(model(x, module.options), script.eager(x, module.options)) < 1e-5
            assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (2, 0, 0)
            assert number < 2 or rose["compiles"] + rose["disk_loads"] == 0


@pytest.mark.parametrize("formula", ["y * (1 + k)", "y.abs() ** (1 + k)"])
def test_a_patch_whose_strength_changes_at_every_call_ends_up_as_a_call_out(formula):
    with scripted(SOURCE + f"def make(k): return lambda y, o: {formula}") as script, counted() as rose:
        model, x, module = kiln.compile_module(script.model), noise(4, 8), script.module
        for step in range(14):
            module.use(module.make(step / 16))
            assert relative_error(model(x, module.options), script.eager(x, module.options)) < 1e-5
    assert rose["call_outs"] and not rose["eager_calls"] and rose["compiles"] <= 3


@pytest.mark.parametrize("name", ["kernel", "two", "an error that is caught"])
def test_a_calls_tensors_are_freed_without_the_collector(name):
    def tensors():
        return sum(type(each) is torch.Tensor and each.shape == (7, 8) for each in gc.get_objects())

    with scripted(SOURCE) as script, counted() as rose:
        script.run(CALLED[name][1])
        model, x = kiln.compile_module(script.model), noise(7, 8)
        # A process's first trace imports parts of torch, which keep its frames.
        model(noise(4, 8), script.module.options)
        script.module.LOG.clear()
        gc.collect()
        gc.disable()
        try:
            before = tensors()
            for _ in range(3):
                model(x, script.module.options)
                assert tensors() == before + len(script.module.LOG)
        finally:
            gc.enable()
    assert rose["call_outs"] and not rose["eager_calls"]


def test_no_function_keeps_kilns_code():
    with scripted(SOURCE) as script, counted() as rose:
        script.run(CALLED["counter"][1])
        functions = script.module.P.__call__, script.module.Block.forward
        before = [(function.__code__, dict(vars(function))) for function in functions]
        kiln.compile_module(script.model)(noise(4, 8), script.module.options)
    assert rose["call_outs"] == 2 and before == [(function.__code__, vars(function)) for function in functions]


@pytest.mark.interpreted(False)
def test_an_operator_from_a_module_that_cannot_be_imported_runs_between_pieces():
    source = """
    @torch.library.custom_op(f'{__name__}::twice', mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
    twice.register_fake(lambda x: torch.empty_like(x))
    class Block(Base):
        def forward(self, x): return twice(self.layer(x).sin()).cos()
    """
    with scripted(source) as script, counted() as rose:
        model = kiln.compile_module(script.model, options={"sizes": "any-size"})
        for x in (noise(4, 8), noise(6, 8)):
            assert relative_error(model(x), script.eager(x)) < 1e-5
    assert (rose["graph_calls"], rose["eager_calls"], rose["compiles"] + rose["disk_loads"]) == (4, 0, 1)


@pytest.mark.interpreted(False)
def test_a_saved_graph_with_call_outs_loads_and_holds_none_of_their_code(tmp_path, monkeypatch):
    class Pipeline:
        pass

    def generate(before, after):
        with scripted(SOURCE) as script, counted() as rose:
            script.run("def a_packs_own_patch(y, o): return y * note(y)\nuse(a_packs_own_patch)")
            pipe, type(script.model).__name__ = Pipeline(), "Saved"
            pipe.unet = script.model
            before(kiln.compile_pipe(pipe), tmp_path / "graphs")
            result = pipe.unet(noise(4, 8), script.module.options)
            after(pipe, tmp_path / "graphs")
        assert (rose["graph_calls"], rose["eager_calls"], rose["call_outs"]) == (2, 0, 2)
        return result, rose

    expected, _ = generate(lambda *_: None, kiln.save_pipe)
    kiln.free_cache()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "empty"))
    actual, rose = generate(kiln.load_pipe, lambda *_: None)
    assert torch.equal(actual, expected) and rose["compiles"] == 0
    assert not any(b"a_packs_own_patch" in file.read_bytes() for file in (tmp_path / "graphs").iterdir())


def test_only_patches_have_other_numbers_than_factors_as_inputs():
    """A layer's own helper, such as a diffusers processor, has to give the program that names its saved graphs."""
    source = """
    class Processor:
        def __call__(self, y): return y / 1.5
    class Block(Base):
        def forward(self, x): return self.layer.processor(self.layer(x))
    """
    with scripted(source) as script, torch.no_grad():
        script.run("blocks[0].layer.processor = Processor()")
        assert trace(Host(), script.model.blocks[0], (noise(4, 8),), {}).program.ops[-1][1][1] == 1.5
