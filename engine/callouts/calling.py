"""Makes one call-out, and holds what it does against the closed list of what a graph can go on with.

It may write into any tensor, edit the dicts that it is given, and return what `Outcome` has a form for. All else that
it does to the block's objects is taken back, and the host runs the block with the recorded effects.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.fakes import storage_id
from . import collectives, outcomes
from .effects import ALL, Objects, held_by
from .journal import is_unchanged, saved
from .outcomes import Path
from .tape import Record, Tape


class Reach(NamedTuple):
    """What a call may get at, of all that the block uses."""

    # The graph's tensors that own the memory of its arguments. They are new to foreign code, unless also in `older`.
    owners: Sequence[Tensor] = ()
    # The block's inputs, and what earlier call-outs have had.
    older: Sequence[Tensor] = ()
    # What the block has made, for this call or an earlier one: lists, dicts, and tensors whose memory is the graph's.
    objects: Sequence[Any] = ()
    # The caller's lists and dicts that hold the block's writes for the length of the call.
    edited: Sequence[Any] = ()


def make(tape: Tape, record: Record, call: Any, reach: Reach, known: frozenset[Path], is_thorough: bool) -> bool:
    """Returns whether a graph can go on. `known` are the arguments that it has written into before.

    A thorough call waits for the device, to learn which it writes into.
    """
    made = {id(call[1]), *map(id, reach.objects), *map(id, reach.edited)}
    passed = outcomes.objects_in(call, made)
    own = _own_tensors(call, made)
    record.given = {path: (each, None) for path, each in passed.values() if id(each) in made or _is_subclass(each)}
    record.given |= {path: (each, each.data) for path, each in own.items()}
    if collectives.works_in_place(record.function):
        # It may write what a tensor happens to hold already.
        known = frozenset(own)
    computed = set(map(storage_id, reach.owners))
    before = {path: saved(each) for path, each in own.items()} if is_thorough else {}
    tensors = (each for each, memory in record.given.values() if _is_made(each, memory, computed))
    objects = Objects([*reach.objects, *reach.edited, *tensors])
    holders = objects.count_holders(Counter())
    with tape.journal.watching(reach.older, record.changes):
        tape.record(record, call)
        if is_thorough:
            # Later calls are watched for writes into its result.
            record.wait()
    result, record.result = [record.result], None
    keeps = objects.count_holders(but=held_by(result, passed)) != holders
    (record.result,) = result
    record.edits = objects.edits()
    allowed = [edit for edit in record.edits if edit.key is not ALL and id(edit.target) in passed]
    edits = [(passed[id(target)][0], key, new) for target, key, _, new in allowed]
    outcome, record.made = outcomes.outcome_of(record.result, record.error, edits, passed)
    writes = known | {path for path, content in before.items() if not is_unchanged(*content)}
    record.touched = {storage_id(record.given[path][1]) for path in writes & own.keys()}  # type: ignore[arg-type]
    if is_thorough:
        tape.journal.settle()
    else:
        record.touched |= computed - set(map(storage_id, reach.older))
    writes_elsewhere = any(storage_id(memory) not in record.touched for memory, _ in record.changes)
    tape.note_outcome(record, outcome._replace(writes=writes, writes_elsewhere=writes_elsewhere, keeps=keeps))
    if is_refused := len(allowed) < len(record.edits):
        tape.take_back(record.edits)
    return not is_refused


def _is_subclass(value: Any) -> bool:
    """The block may have made one around a graph's tensor."""
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)


def _is_made(value: Any, memory: Tensor | None, computed: set[int]) -> bool:
    """The guard looks after the caller's tensors."""
    return _is_subclass(value) if memory is None else storage_id(memory) in computed


def _own_tensors(call: Any, made: set[int]) -> dict[Path, Tensor]:
    """The arguments, and what the containers hold that were made for the call. Others hold the caller's tensors."""

    def is_own(path: Path) -> bool:
        holders = (outcomes.follow(call, path[:end]) for end in range(1, len(path)))
        return all(not isinstance(holder, dict) or id(holder) in made for holder in holders)

    return {path: tensor for path, tensor in outcomes.tensors_in(call, made).items() if is_own(path)}


def has_only_tensors(call: Any) -> bool:
    return all(type(value) in (Tensor, tuple) or path == (1,) for path, value in outcomes.walk(call))


def let_go(record: Record, needed: Iterable[Tensor]) -> None:
    """Of the arguments that the block has no more use for, such as a kernel's queries, keys and values."""
    kept = set(map(storage_id, needed)) | {storage_id(record.given[path][1]) for path in record.outcome.writes}  # type: ignore[arg-type]
    record.owners = [each if each is not None and storage_id(each) in kept else None for each in record.owners]
    record.given = {path: pair for path, pair in record.given.items() if pair[1] is None or storage_id(pair[1]) in kept}
    record.touched &= kept
