"""How much memory a program takes when it runs operator by operator. A graph, which fuses them, takes about as much."""

from collections import Counter
from itertools import accumulate

from .program import Operand, Program
from .values import Values


def peak_bytes(program: Program) -> int:
    """Without its inputs. Its sizes have to be exact."""
    values, last_use = Values(program), dict[Operand, int]()
    for operand, maker in values.makers.items():
        if (owner := values.owner(operand))[0] == "val":
            last_use[owner] = max(last_use.get(owner, maker), maker, *values.users[operand])
    changes = Counter[int]()
    for owner, last in last_use.items():
        size = int(values.fakes[owner].untyped_storage().nbytes())
        changes[values.makers[owner]] += size
        changes[last + 1] -= size
    return max(accumulate(changes[position] for position in sorted(changes)), default=0)
