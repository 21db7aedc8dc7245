"""The engine's status as text for people."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from .summary import plural

_LOW_SHARE = 0.8
_NO_GRAPHS = "No graphs are loaded, so ask again after sampling. Connect `after` to a sampler's result, in a workflow."


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def report(state: dict[str, Any], recent_runs: Iterable[str] = ()) -> str:
    counters = state["counters"]
    shares = {(row["model"], row["resolution"]): row["in_graphs"] for row in state["shares"]}
    groups = defaultdict(list)
    for row in state["graphs"]:
        groups[row["model"], row["resolution"]].append(row)
    lines = [
        f"Since the start: {counters['compiles']} compiled, {counters['disk_loads']} loaded from disk; graphs ran "
        f"{counters['graph_calls']} of {plural(counters['graph_calls'] + counters['eager_calls'], 'block call')}.",
        f"{plural(counters['audits'], 'audit')}, of which {counters['audit_failures']} failed.",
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
        blocks[row["reason"].rstrip("."), row["pack"], row["remedy"]].append(row["block"])
    lines += ["", "Fallbacks:" if blocks else "No fallbacks."]
    for (reason, pack, remedy), names in blocks.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        source = f" It comes from {pack}." if pack else ""
        lines.append(f"  {', '.join(names[:3])}{more}: {reason}.{source} {remedy}".rstrip())
    causes = [
        f"  {model} at {resolution} spends {1 - share:.0%} of its time outside graphs: between blocks or in patches."
        for (model, resolution), share in shares.items()
        if share < _LOW_SHARE
    ]
    if blocks:
        causes.append("  The fallbacks above run at the host's speed.")
    if any(row["slow_precision"] for row in state["graphs"]):
        causes.append("  The model runs in fp32 on a GPU, where matmuls take nearly all the time. Use fp16 or bf16.")
    if causes:
        lines += ["", "What limits the gain:", *causes]
    disk = state["disk"]
    return "\n".join(
        [*lines, "", f"Pool: {_size(state['pool']['bytes'])}. Disk: {_size(disk['bytes'])} in {disk['path']}"]
    )
