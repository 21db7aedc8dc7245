"""What a run would have taken without Kiln: its own steps, with the host's time in place of each graph's."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

# Of the time in graphs, this much has to be of kinds that the host was timed on. The rest counts as no gain.
_COVERED = 0.95


@dataclass
class StepTimes:
    """One call of the model. Times are seconds."""

    # The block calls that graphs served, by kind.
    counts: Counter[Hashable] = field(default_factory=Counter)
    seconds: float = 0.0
    # Since the step before: the sampler, and other models.
    gap: float | None = None
    # Whether it traced, loaded or verified, which later steps will not.
    is_one_off: bool = False
    # Whether a replay of the whole model served it.
    is_replayed: bool = False
    # Where its block calls were timed: all that they took, and each without its audit or timing.
    in_blocks: float | None = None
    calls: list[tuple[Hashable, float]] = field(default_factory=list)
    # Spent on timing the host.
    timing: float = 0.0


def call_seconds(steps: Iterable[StepTimes]) -> dict[Hashable, float]:
    """What each kind of call takes with Kiln. Timing the host empties the pool, so such steps are the second choice."""
    calm: defaultdict[Hashable, list[float]] = defaultdict(list)
    disturbed: defaultdict[Hashable, list[float]] = defaultdict(list)
    for step in steps:
        for kind, seconds in () if step.is_one_off else step.calls:
            (disturbed if step.timing else calm)[kind].append(seconds)
    return {kind: statistics.median(times) for kind, times in (disturbed | calm).items()}


def share_in_graphs(steps: Iterable[StepTimes]) -> float | None:
    """Of a step's time, without its audit."""
    timed = (step for step in steps if step.calls and not (step.is_one_off or step.is_replayed))
    pairs = ((sum(seconds for _, seconds in step.calls), step.seconds - (step.in_blocks or 0)) for step in timed)
    shares = [inside / (inside + max(outside, 0)) for inside, outside in pairs if inside > 0]
    return statistics.median(shares) if shares else None


def one_off_seconds(steps: Sequence[StepTimes]) -> float:
    """What block calls took beyond their usual time, in the steps that traced or loaded graphs."""
    usual = call_seconds(steps)
    calls = (call for step in steps if step.is_one_off for call in step.calls)
    return max(sum(seconds - usual.get(kind, seconds) for kind, seconds in calls), 0)


def _usual_gap(steps: Sequence[StepTimes]) -> float:
    """Long and short ones may alternate, and a few hold another model's compile or a pause."""
    gaps = sorted(step.gap for step in steps if step.gap is not None)
    return statistics.fmean(min(gap, gaps[(len(gaps) - 1) * 3 // 4]) for gap in gaps) if gaps else 0.0


def step_seconds(
    steps: Sequence[StepTimes], ratio_of: Callable[[Hashable], float | None]
) -> tuple[float, float] | None:
    """The mean step with Kiln and without it, or None if too little has been timed."""
    usable, kiln = [step for step in steps if not step.is_one_off], call_seconds(steps)
    ratios = {kind: ratio for kind in kiln if (ratio := ratio_of(kind)) is not None}
    spent = {kind: kiln.get(kind, 0) * count for kind, count in sum((s.counts for s in usable), Counter()).items()}
    if not ratios or sum(spent.get(kind, 0) for kind in ratios) < _COVERED * sum(spent.values()):
        return None
    pairs, by_blocks = [], None
    for step in usable:
        eager = by_blocks
        if not step.is_replayed:
            steady = {kind: count * kiln.get(kind, 0) for kind, count in step.counts.items()}
            outside = step.seconds - (sum(steady.values()) if step.in_blocks is None else step.in_blocks)
            eager = max(outside, 0) + sum(seconds * ratios.get(kind, 1) for kind, seconds in steady.items())
            by_blocks = eager if step.counts else by_blocks
        if eager is not None:
            pairs.append((step.seconds - step.timing, eager))
    if not pairs:
        return None
    with_kiln, without = (statistics.fmean(side) + _usual_gap(steps) for side in zip(*pairs, strict=True))
    return (with_kiln, without) if with_kiln > 0 and without > 0 else None
