"""What a benchmark's times say: who is faster, and when compiling pays off."""

import math
import statistics
from collections.abc import Mapping, Sequence

from . import gain
from .summary import plural

# Rounds that differ by more than this cannot show a tie.
_STEADY = 1 + 3 * gain.NOISE


def _middle(times: Sequence[float]) -> Sequence[float]:
    """The more rounds there are, the more of them may have been disturbed."""
    outliers = (len(times) - 1) // 3
    return sorted(times)[outliers : len(times) - outliers]


def verdict(eager: Sequence[float], kiln: Sequence[float]) -> gain.State:
    """A side has to win by its median, and with each round against each of the other's. Noise leaves it `measuring`."""
    fast, slow = sorted(map(_middle, (eager, kiln)), key=statistics.median)
    state = gain.verdict(statistics.median(eager) / statistics.median(kiln))
    if state == "tie":
        return state if max(*fast, *slow) <= min(*fast, *slow) * _STEADY else "measuring"
    return state if min(slow) > max(fast) * (1 + gain.NOISE / 2) else "measuring"


def compile_time(costs: Mapping[str, float | None], built_now: int) -> str:
    if not costs:
        return "none, because no graph ran"
    total, graphs = gain.total_cost(costs), plural(len(costs), "graph")
    figure = f"{gain.duration(total)} for {graphs}" if total is not None else f"unknown for {graphs} of an older Kiln"
    if not built_now:
        return f"{figure}, already paid before this benchmark"
    earlier = "" if built_now >= len(costs) else f" for {built_now} of them, and before it for the others"
    return f"{figure}, paid during this benchmark{earlier}"


def pays_off(eager: Sequence[float], kiln: Sequence[float], costs: Mapping[str, float | None], steps: int) -> str:
    state, total = verdict(eager, kiln), gain.total_cost(costs)
    if not costs:
        return "not while no graph runs"
    if state == "measuring":
        return "Kiln cannot tell, because the times vary too much. Close other programs, or raise `steps`."
    if state != "faster":
        return "never" if state == "slower" else "not at this size, where it is a tie"
    saving = statistics.median(eager) - statistics.median(kiln)
    image = f"of {plural(steps, 'step')}"
    if total is None:
        return f"unknown, but each image {image} saves {gain.duration(saving)}"
    return f"after {plural(max(math.ceil(total / saving), 1), 'image')} {image}"
