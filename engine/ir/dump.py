"""Programs in readable form, for KILN_DUMP."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ..private import DisableAutocast
from ..report.stats import log
from . import execute, fakes, sizes
from .program import Operand, Program


def write(folder: Path, name: str, sections: Callable[[], Iterable[str]]) -> None:
    """Appends, because several traces can give one program. A dump that fails never fails a run."""
    try:
        content = "\n\n".join(sections())
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.txt").open("a", encoding="utf-8") as file:
            file.write(content + "\n\n")
    except OSError as error:
        log.warning("Kiln cannot write its dump (%s). Set KILN_DUMP to a writable folder.", error)
    except Exception:
        log.exception("Kiln leaves %s out of its dump", name)


def text(program: Program) -> str:
    """It is run on fakes, to learn how many values each op makes and of what types."""
    lines = [f"{name} = {value}" for name, value in program.flags]
    lines += [f"{name}: a size, {value} while tracing" for name, value in program.symbols]
    lines += [f"assumes {_expression(fact)}" for fact in program.assumptions]
    for index, (shape, strides, dtype, device) in enumerate(program.inputs):
        roles = [role for role, among in (("weight", program.weights), ("written", program.written)) if index in among]
        layout = f"{dtype}{_operand(('list', *shape))}, strides {_operand(('list', *strides))}"
        lines.append(", ".join([f"in{index}: {layout}", str(device), *roles]))
    inputs, count = execute.FakeInputs(program), 0

    def describe(position: int, name: str, args: list[object], kwargs: dict[str, object]) -> object:
        nonlocal count
        made = execute.as_values(result := execute.call(name, args, kwargs))
        _, operands, keywords = program.ops[position]
        given = ", ".join([*map(_operand, operands), *(f"{key}={_operand(value)}" for key, value in keywords)])
        names = ", ".join(f"v{count + index}" for index in range(len(made))) or "_"
        lines.append(f"{names} = {name}({given})  # " + ", ".join(str(each.dtype) for each in made if each is not None))
        count += len(made)
        return result

    # The program has autocast's conversions in it already.
    with DisableAutocast(), inputs.mode, fakes.computing(bool(program.symbols)):
        execute.walk(program, inputs.symbols, inputs.tensors, describe)
    return "\n".join([*lines, "return " + ", ".join(map(_operand, program.outputs))])


def _operand(operand: Operand) -> str:
    if type(operand) is not tuple:
        return repr(operand)
    kind, *rest = operand
    if kind == "list":
        return f"[{', '.join(map(_operand, rest))}]"
    return _expression(rest[0]) if kind == "sym" else f"{'in' if kind == 'in' else 'v'}{rest[0]}"


def _expression(expr: sizes.Expr) -> str:
    return f"{expr[0]}({', '.join(map(_expression, expr[1:]))})" if isinstance(expr, tuple) else str(expr)
