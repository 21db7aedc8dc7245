"""The engine's status as text for people: the gain, what limits it, what to do, and then the details."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..options import OptionError
from . import eight_bits
from .gain import Gain
from .summary import plural

Row = dict[str, Any]

_LOW_SHARE = 0.8


@dataclass
class Findings:
    """What a report is about: one prompt, or all that an engine has done."""

    # Each with words on where it comes from.
    gains: list[tuple[Row, str]] = field(default_factory=list)
    fallbacks: list[Row] = field(default_factory=list)
    # Why a figure is missing.
    remarks: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)


def report(state: dict[str, Any], recent_runs: Iterable[str] = ()) -> str:
    if not isinstance(recent_runs, Iterable):
        raise OptionError(f"recent_runs is {recent_runs!r}. Leave it out, or give lines of text.")
    runs = [recent_runs] if isinstance(recent_runs, str) else list(map(str, recent_runs))
    remarks = [f"{row['model']}, {eight_bits.describe(row)}" for row in state["int8"]]
    return write(state, Findings([(row, "") for row in state["gains"]], state["fallbacks"], remarks, runs=runs))


def write(state: dict[str, Any], findings: Findings) -> str:
    gains = [f"{row['model']} at {row['resolution']}{source}: {Gain(**row)}" for row, source in findings.gains]
    limits, advice = _limits(state, findings)
    sections = {
        "The gain": [*gains, *findings.remarks] or ["No model has run through Kiln yet."],
        "What limits the gain": limits or ["Nothing that Kiln can see."] * bool(gains),
        "What to do": list(dict.fromkeys([*findings.advice, *advice])) or ["Nothing."] * bool(gains),
        "Details": _details(state, findings.runs),
    }
    rank = [f"This is rank {state['rank']} of {state['world_size']}."] * (state["world_size"] > 1)
    return "\n\n".join([*rank, *("\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines)])


def _limits(state: dict[str, Any], findings: Findings) -> tuple[list[str], list[str]]:
    """And the advice that follows from them."""
    limits, advice, blocks = [], [], defaultdict(list)
    for row in findings.fallbacks:
        blocks[row["reason"].rstrip("."), row["pack"], row["remedy"]].append(row["block"])
    if left := list(dict.fromkeys(row["block"] for row in findings.fallbacks)):
        limits.append(f"These fallbacks run at the host's speed: {_some(left)}.")
    for (reason, pack, remedy), names in blocks.items():
        source = f" It comes from {pack}." if pack else ""
        advice.append(f"{_some(list(dict.fromkeys(names)))}: {reason}.{source} {remedy}".rstrip())
    gains = {(row["model"], row["resolution"]): row for row, _ in findings.gains}
    for row in state["shares"]:
        if (row["model"], row["resolution"]) in gains and row["in_graphs"] < _LOW_SHARE:
            outside = f"spends {1 - row['in_graphs']:.0%} of its time outside graphs"
            limits.append(f"{row['model']} at {row['resolution']} {outside}: between blocks or in patches.")
    in_fp32 = (row for row in state["graphs"] if row["slow_precision"] and (row["model"], row["resolution"]) in gains)
    for model in dict.fromkeys(row["model"] for row in in_fp32):
        limits.append(f"{model} runs in fp32 on a GPU, where matmuls take nearly all the time.")
        advice.append(f"Run {model} in fp16 or bf16, if it allows that.")
    for (model, resolution), row in gains.items():
        if row["reload_seconds"]:
            limits.append(f"{model} at {resolution} had to load its graphs again, because they had been freed.")
            advice.append("Free the cache only when you need the memory, and not after each image.")
        elif row["state"] in ("tie", "slower"):
            limits.append(f"Graphs do not speed up {model} at {resolution} on this device.")
            advice.append(f"At {resolution}, {model} can do without Kiln.")
        elif row["state"] == "waiting":
            limits.append(f"Some graphs for {model} at {resolution} were not ready when it ran.")
            advice.append("Run it again once they are built.")
        elif row["state"] == "measuring":
            advice.append("Run it again for a figure.")
    return limits, advice


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"


def _details(state: dict[str, Any], runs: list[str]) -> list[str]:
    counters, disk = state["counters"], state["disk"]
    shares = {(row["model"], row["resolution"]): row["in_graphs"] for row in state["shares"]}
    groups = defaultdict(list)
    for row in state["graphs"]:
        groups[row["model"], row["resolution"]].append(row)
    lines = [*runs, "Graphs by resolution:" if groups else "No graphs are loaded."]
    for key, rows in groups.items():
        generic = sum(row["generic"] for row in rows)
        any_size = f" ({generic} for any size)" if generic else ""
        share = f", {shares[key]:.0%} of the time inside graphs" if key in shares else ""
        kinds = ", ".join(f"{count} {name}" for name, count in Counter(row["block"] for row in rows).items())
        lines.append(
            f"  {' at '.join(key)}: {plural(len(rows), 'graph')}{any_size}, "
            f"{plural(sum(row['calls'] for row in rows), 'call')}{share}: {kinds}"
        )
    ahead = f", {counters['prebuilds']} built ahead" if counters["prebuilds"] else ""
    return [
        *lines,
        f"Since the start: {counters['compiles']} compiled{ahead}, {counters['disk_loads']} loaded from disk; graphs "
        f"ran {counters['graph_calls']} of {plural(counters['graph_calls'] + counters['eager_calls'], 'block call')}.",
        f"{plural(counters['audits'], 'audit')}, of which {counters['audit_failures']} failed.",
        f"Pool: {_size(state['pool']['bytes'])}. Disk: {_size(disk['bytes'])} in {disk['path']}",
    ]
