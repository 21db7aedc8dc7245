"""The engine's status as text for people."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch

from .runtime import shelves
from .runtime.summary import plural
from .status import status

_LOW_SHARE = 0.8
_NO_GRAPHS = "No graphs are loaded, so ask again after sampling. Connect `after` to a sampler's result, in a workflow."

# Words from a fallback's reason, and what the user can do about it.
REMEDIES = {
    "foreign code": "The patch works and the rest stays compiled. Remove it to compile this block too.",
    "replaced its forward": "The patch works. Remove it to compile this block too.",
    "only its owner": "Load fp8, int8 or unquantised weights with a stock loader to compile this block.",
    "native code": "Start the host with its default or PyTorch attention to compile this block.",
    "reaches into": "Start the host with its default or PyTorch attention to compile this block.",
    "get_free_memory": "Start the host without its split or quad attention flag to compile this block.",
    "memory ran out": "Lower the resolution or the batch size.",
    "call to call": "Look for a node that varies a setting at each step.",
    "compiler": "Free the cache to try again. The debug log has the details.",
    "wrong result": "The image is right, because the host ran the block.",
}


def remedy(reason: str) -> str:
    if "Install" in reason or "install" in reason:
        return ""
    return next((text for words, text in REMEDIES.items() if words in reason), "The result is the host's own.")


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def _runs_fp32_on_a_gpu() -> bool:
    programs = (trace.program for shelf in shelves.every() for trace in shelf.traces())
    return any(
        p.device.type != "cpu" and all(kind[2] == torch.float32 for kind in p.inputs if kind[2].is_floating_point)
        for p in programs
    )


def report(recent_runs: Iterable[str] = ()) -> str:
    state = status()
    counters = state["counters"]
    shares = {(row["model"], row["resolution"]): row["in_graphs"] for row in state["shares"]}
    groups = defaultdict(list)
    for row in state["graphs"]:
        groups[row["model"], row["resolution"]].append(row)
    lines = [
        f"Since the start: {counters['compiles']} compiled, {counters['disk_loads']} loaded from disk; graphs ran "
        f"{counters['graph_calls']} of {plural(counters['graph_calls'] + counters['eager_calls'], 'block call')}.",
        *recent_runs,
        "",
        "Graphs by resolution:" if groups else _NO_GRAPHS,
    ]
    for key, rows in groups.items():
        generic = sum(row["generic"] for row in rows)
        any_size = f" ({generic} for any size)" if generic else ""
        share = f", {shares[key]:.0%} of the time inside graphs" if key in shares else ""
        kinds = ", ".join(f"{count} {name}" for name, count in Counter(row["block"] for row in rows).items())
        lines.append(
            f"  {' at '.join(key)}: {plural(len(rows), 'graph')}{any_size}, "
            f"{plural(sum(row['calls'] for row in rows), 'call')}{share}: {kinds}"
        )
    blocks = defaultdict(list)
    for row in state["fallbacks"]:
        blocks[row["reason"].rstrip(".")].append(row["block"])
    lines += ["", "Fallbacks:" if blocks else "No fallbacks."]
    for reason, names in blocks.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        lines.append(f"  {', '.join(names[:3])}{more}: {reason}. {remedy(reason)}".rstrip())
    causes = [
        f"  {model} at {resolution} spends {1 - share:.0%} of its time outside graphs: between blocks or in patches."
        for (model, resolution), share in shares.items()
        if share < _LOW_SHARE
    ]
    if blocks:
        causes.append("  The fallbacks above run at the host's speed.")
    if _runs_fp32_on_a_gpu():
        causes.append("  The model runs in fp32 on a GPU, where matmuls take nearly all the time. Use fp16 or bf16.")
    if causes:
        lines += ["", "What limits the gain:", *causes]
    disk = state["disk"]
    return "\n".join(
        [*lines, "", f"Pool: {_size(state['pool']['bytes'])}. Disk: {_size(disk['bytes'])} in {disk['path']}"]
    )
