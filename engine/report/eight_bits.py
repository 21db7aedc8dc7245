"""What `precision: int8` did in one run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# The most error that a block may have, as a share of what it adds to its input.
BUDGET = 0.05

TOO_SMALL = "too few tokens or channels to gain, or weights that are in eight bits already"
NO_FAST_PRODUCTS = "this device has no fast integer products"
NOT_FASTER = "eight bits were not clearly faster on this device"
OVER_BUDGET = f"the error was over the budget of {BUDGET:.0%}"
NOT_READY = "the graph is not ready yet"
NO_MEMORY = "memory was too short for the graph in eight bits"
DROPPED = "the graph in eight bits failed"
# JSON has no infinity, so this stands for a result that was not finite.
_NOT_FINITE = 1e9


@dataclass
class EightBits:
    """Both are by block."""

    errors: dict[str, float] = field(default_factory=dict)
    # Why it runs its exact graph.
    exact: dict[str, str] = field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        reasons = Counter(reason for block, reason in list(self.exact.items()) if block not in self.errors)
        worst = max(list(self.errors.values()), default=None)
        worst = _NOT_FINITE if worst == math.inf else worst
        return {"blocks": len(self.errors), "error": worst, "budget": BUDGET, "exact": dict(reasons)}

    def __str__(self) -> str:
        return describe(self.fields())


def describe(row: dict[str, Any]) -> str:
    count, total = row["blocks"], row["blocks"] + sum(row["exact"].values())
    reasons = "; ".join(f"{number}: {reason}" for reason, number in Counter(row["exact"]).most_common())
    if not count:
        return f"int8: no gain, because no block runs in eight bits{f' ({reasons})' if reasons else ''}."
    error = f"with at most {row['error']:.1%} error in what each adds"
    error = "and one gave a result that was not finite" if row["error"] == _NOT_FINITE else error
    text = f"int8: {count} of {total} blocks run in eight bits, {error}."
    if row["error"] > BUDGET:
        text += f" An audit found that, and a block over {BUDGET:.0%} is exact from the next image on."
    return f"{text} The others are exact ({reasons})." if reasons else text
