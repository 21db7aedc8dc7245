"""Keeps benchmark runs, and makes the one table of results from those of today's code."""

import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from devkit.paths import ROOT

STORED, PAGE = ROOT / "benchmarks" / "stored.json", ROOT / "docs" / "results.md"
_MOCK = "mock card"
# Each column of a suite that the table shows: its heading, and its format.
_COLUMNS = {
    "step s": ("Step", "{:.2f} s"),
    "speed-up": ("Speed-up", "{:.2f}x"),
    "first image s": ("First image", "{:.1f} s"),
    "restart adds s": ("Restart adds", "{:.1f} s"),
    "launches": ("Launches", "{:,}"),
    "MB": ("MB", "{:,}"),
    "peak MiB": ("Peak MiB", "{:,}"),
    **{f"{card} ms (calculated)": (f"{card}*", "{:,.0f}") for card in ("3090", "4090", "5090", "H100")},
}
_HEAD = """# Results

**No GPU has been measured.** Times are from two cores of a CPU, where a gap under 10% is a tie. The mock card gives
counts for one step, and no times. Columns with a * are **calculated** milliseconds, from those counts and the card's
published peak rates. [Benchmarks](internals/benchmarks.md) has each method. `dev.py bench --store` writes this page.

"""
Runs = dict[str, dict[str, Any]]


def _code(suite: str) -> str:
    """Of all that builds this suite's graphs."""
    from kiln.engine.backends import choose

    return str(choose.create("inductor", torch.device("cuda" if suite.startswith("card-") else "cpu")).fingerprint)


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else ""
    return next(iter(re.findall(r"model name\s*: (.*)", described)), platform.processor())


def stored() -> Runs:
    return json.loads(STORED.read_text(encoding="utf-8")) if STORED.exists() else {}


def _keep(runs: Runs) -> None:
    STORED.write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")


def store(suite: str, rows: dict[str, dict[str, Any]], rounds: int) -> None:
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    device = _MOCK if suite.startswith("card-") else _processor()
    run = {"device": device, "torch": torch.__version__, "commit": commit, "code": _code(suite), "rounds": rounds}
    _keep(stored() | {suite: run | {"rows": rows}})


def update() -> None:
    _keep(runs := {suite: run for suite, run in stored().items() if run["code"] == _code(suite)})
    PAGE.write_text(page(runs), encoding="utf-8")


def page(runs: Runs) -> str:
    lines = [["Suite", "Contender", *(heading for heading, _ in _COLUMNS.values())], ["---"] * (2 + len(_COLUMNS))]
    for suite, run in sorted(runs.items(), key=lambda each: (each[1]["device"] == _MOCK, each[0])):
        title = f"`{suite}` on {run['device']}, at `{run['commit']}`"
        for contender, row in run["rows"].items():
            cells = ["" if row.get(key) is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items()]
            lines.append([title, contender, *cells])
            title = ""
    return _HEAD + "".join(f"|{'|'.join(line)}|\n" for line in lines)
