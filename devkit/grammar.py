"""Seeded blocks and patches from a small grammar: types, casts, views, writes, strengths and call-outs."""

import random
from collections.abc import Callable
from typing import Any

import torch

from .scripted import scripted
from .toys import noise

_HEAD = """
@dataclasses.dataclass
class Box: h: torch.Tensor
STATE = Thing(calls=0, kept=None, stash=None, log=[])
def late():
    STATE.calls += 1
    return STATE.calls > {late}
def pure(k): return lambda v, t: {pure}
"""
# All values are [4, 8]. Their arithmetic is elementwise, so a graph that rounds as eager does has its very bits.
_VALUES = """\
{a} + {b}; {a} * {b}; {a} - {b} * 0.7; {a} / 0.3; {a} + 0.7; -{a}; {a}.clone(); {a} * 1; {a}.contiguous(); {a}.float()
{a}.to(HALF); {a}.to(HALF).float() * 3; {a}.to({b}.dtype); {a}.type_as({b}) - {b}; torch.maximum({a}, {b})
{a}[:]; {a}.t().t(); {a}.flip(0); {a}.view(4, 8); {a}.t().contiguous().t(); {a}.detach(); torch.cat([{a}[:1], {b}[1:]])
torch.where({a} >= 0.7, {a}, {b}); {a} * ({b} > 0.1); {a} + (t.to(HALF).float() - 900) / 64; {a} + (t - 937.3).to(HALF)
({a} * 8).round() / 8; {a} + ({b} * 4).long(); o['pure']({a}, t); o['pure']({a}.to(HALF), t)"""
_WRITES = """\
{a}.add_({b}.clone()); {a}.mul_(0.7); {a}[1:3].zero_(); {a}[:, ::2] *= 3; {a}[0] = {b}[1].clone(); {a}.t()[2].neg_()
{a}.copy_({b} + 1); {a}.clamp_(-0.7, 0.7)"""
_PURE = """\
v * k; v / k; k - v; v + k; v * (v >= k); v.clamp(-k, k); v.lerp(-v, k); v.masked_fill(v < 0, k); v * (v * 0 + k >= k)
v + (t.to(v.dtype) / 1024 <= k)"""
# How the block calls it, and the function's body. `is_late` turns true at some call.
_CALL_OUTS = [
    ("{r} = {f}({a})", "return h * 2"),
    ("{r} = {f}({a})", "return h"),
    ("{r} = {f}({a})", "return h[:]"),
    ("{r} = {f}({a})", "return h[:] if is_late else h.clone()"),
    ("{r} = {f}({a})", "return STATE.stash[:]"),
    ("{r} = {f}({a})", "return h.float() if is_late else h + 1"),
    ("{r} = {a} + {f}({a})", "return h.mul_(2)[:1] if is_late else h + 1"),
    ("{r} = {a} + {f}({a})", "STATE.stash.mul_(1 + is_late); return h[:1] * 1 if is_late else h * 1"),
    ("{r} = {a} * 1; {f}({a})", "h.mul_(1 + is_late)"),
    ("{r} = {a} * 1; {f}({r})", "STATE.log.append(h.detach())"),
    ("{r} = {a} * 1; {f}({r})", "STATE.kept = h"),
    ("{r} = {a} * 1; {f}({r})", "STATE.kept is None or STATE.kept.add_(1); STATE.kept = None"),
    ("{r} = {a} * 1; {f}({r}); {r} = {r} * getattr({r}, 'gain', 1)", "h.gain = 3"),
    ("{r} = {a} * 1; {f}({r}); {r} = {r} * getattr({r}, 'gain', 1)", "is_late and setattr(h, 'gain', 3)"),
    ("{r} = {a} * 1; {f}({r})", "h.data = h * 2 if is_late else h.data"),
    ("box = Box({a}); {f}(box); {r} = box.h", "h.h = h.h * 3"),
    ("box = Box({a}); {f}(box); {r} = box.h", "h.h = h.h * 3 if is_late else h.h"),
    ("box = Box({a} * 1); {f}(box); {r} = box.h", "h.h.add_(int(is_late))"),
    ("items = [{a}]; {f}(items); {r} = items[-1]", "is_late and h.append(h[0] * 2)"),
    (
        "deep = {{0: [{{0: [{{0: {a}}}]}}]}}; {f}(deep); {r} = deep[0][0][0][0][0]",
        "h[0][0][0][0][0] = h[0][0][0][0][0] * 2",
    ),
    ("{r} = {f}({a})['h']", "return {'h': h[:], 'n': int(is_late)}"),
    ("found = {f}({a}); {r} = found.pop()", "STATE.log.append(found := [h * 2]); return found"),
]


def _choices(text: str) -> list[str]:
    return text.replace("\n", "; ").split("; ")


def source(seed: int, call_outs: int) -> str:
    chance, names, functions = random.Random(seed), ["x", "y"], list[str]()
    lines = []
    kinds = ["call"] * call_outs + chance.choices(["value", "value", "write"], k=chance.randint(4, 9))
    chance.shuffle(kinds)
    for kind in ("value", *kinds):
        words = {"a": chance.choice(names[-3:]), "b": chance.choice(names), "r": f"v{len(names)}"}
        if kind == "write":
            lines.append(chance.choice(_choices(_WRITES)).format(**words | {"a": chance.choice(names)}))
            continue
        if kind == "value":
            lines.append(f"{words['r']} = {chance.choice(_choices(_VALUES)).format(**words)}")
        else:
            call, body = chance.choice(_CALL_OUTS)
            lines.append(call.format(**words, f=f"o['calls'][{len(functions)}]"))
            functions.append(f"def f{len(functions)}(h):\n    is_late = late()\n    {body}\n")
        names.append(words["r"])
    late, half = chance.choice([1, 3, 6]) * call_outs, chance.choice(["bfloat16", "float16"])
    return "".join(
        [
            _HEAD.format(late=late, pure=chance.choice(_choices(_PURE))),
            *functions,
            f"HALF, CALLS = torch.{half}, [{', '.join(f'f{number}' for number in range(call_outs))}]\n",
            "class Block(Base):\n    def forward(self, x, y, t, o):\n",
            *(f"        {line}\n" for line in lines),
            f"        return {', '.join(names[2:])},\n",
        ]
    )


def observe(seed: int, call_outs: int, prepare: Callable[[Any], Any], calls: int = 8) -> list[list[Any]]:
    """For each call: all that its caller and its patches can see afterwards."""
    chance, seen = random.Random(-seed), []
    with scripted(source(seed, call_outs)) as script, torch.no_grad():
        module, state = script.module, script.module.STATE
        block, sharing = prepare(script.model.blocks[0]), chance.choice(["none"] * 4 + ["same", "beside", "overlap"])
        dtype = chance.choice([torch.float32, module.HALF])
        for call in range(calls):
            memory = noise(8, 8, seed=call).to(dtype)
            x = memory[:4] if sharing in ("beside", "overlap") else memory[:4].clone()
            y = {"same": x, "beside": memory[4:], "overlap": memory[2:6]}.get(sharing, memory[4:].to(module.HALF) * 1)
            options = {"pure": module.pure((0.5, 0.7, 0.9)[call % 3]), "calls": module.CALLS}
            state.stash, state.kept = x, None
            results = block(x, y, torch.full((4, 1), 1000.0 - 63 * call, device=x.device), options)
            logged = [each for entry in state.log for each in (entry if type(entry) is list else [entry])]
            tensors = [*results, x, y, *logged]
            addresses = [each.untyped_storage().data_ptr() for each in (*results, x, y)]
            gains = [vars(each) for each in results]
            seen.append([[each.clone() for each in tensors], list(map(addresses.index, addresses)), gains, state.calls])
            state.log.clear()
    return seen
