"""Set up a private environment under .dev/ and run the demo, the tests or the benchmarks in it.

    python dev.py demo [args]                    one workflow with and without Kiln; --card uses the mock card
    python dev.py test [--quick] [pytest args]   ruff, mypy and pytest; --quick runs fewer tests, and --all more
    python dev.py stack NAME... [--quick]        the engine's and the hosts' tests on, say, python=3.14 torch=2.11
    python dev.py families [names]               how much of each of the host's models and VAEs runs in graphs
    python dev.py bench [args]                   benchmarks/run.py
    python dev.py gpu-check [args]               benchmarks/gpu_check.py, on a GPU with this interpreter and no set-up

The host is the ComfyUI that COMFYUI_DIR names or that this pack sits in, else a pinned copy. Nothing is installed into
your own environment, and nothing is written outside this folder and the system's temporary one.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from devkit import host
from devkit.paths import DEV, ROOT
from devkit.stack import Stack, StackError

PYTHON = Stack().python
# Each process takes about as long as the others.
SECOND_HALF = ("tests/product", "tests/server", "tests/store", "tests/pipelines")
CUDA_TESTS = "tests/cuda"
SELECTIONS = {"--quick": "not slow and not wide", "--all": ""}
STACK_TESTS = ("tests/engine",), ("tests/models", "tests/pipelines")


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    """Run a command, and exit with its status if it fails."""
    if status := subprocess.call([str(part) for part in command], cwd=cwd):
        sys.exit(status)


def set_up(stack: Stack = Stack()) -> None:  # noqa: B008
    """Make the virtual environment and get the host, skipping what is already there."""
    stack.create()
    folder = host.own_host() or host.fetch_host(stack.python)
    stack.install(folder)
    # Without it, each of the many processes would compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def check_types() -> None:
    """mypy names a package after its folder, and a checkout can have any name. So it checks a copy called `kiln`."""
    stage = DEV / "typecheck"
    shutil.rmtree(stage, ignore_errors=True)
    library = [*ROOT.glob("__*__.py"), *ROOT.glob("engine/**/*.py"), *ROOT.glob("nodes/**/*.py")]
    tooling = [ROOT / "dev.py", *ROOT.glob("devkit/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    for folder, files in ((stage / "kiln", library), (stage, tooling)):
        for file in files:
            copy = folder / file.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy)
    options = ("--config-file", ROOT / "pyproject.toml", "--cache-dir", DEV / "cache" / "mypy")
    run(PYTHON, "-m", "mypy", *options, ".", cwd=stage)


def test(args: list[str]) -> None:
    set_up()
    if sys.platform != "darwin":
        host.fetch_aimdo(PYTHON)
    run(PYTHON, "-m", "ruff", "check", ".")
    check_types()
    rest = [f"--ignore={folder}" for folder in (*SECOND_HALF, CUDA_TESTS)]
    run_tests(PYTHON, args, rest, SECOND_HALF, [CUDA_TESTS])


def stack(args: list[str]) -> None:
    """Names come first, and then pytest's arguments."""
    names = list(itertools.takewhile(lambda arg: not arg.startswith(("-", "tests")), args))
    if not names:
        raise StackError("Name the stack, as in: python dev.py stack python=3.14 torch=2.11 comfy-kitchen")
    set_up(stack=(named := Stack.named(names)))
    if sys.platform != "darwin":
        host.fetch_aimdo(named.python)
    named.describe()
    run_tests(named.python, args[len(names) :], *STACK_TESTS)


def run_tests(python: Path, args: list[str], *groups: Sequence[str]) -> None:
    """The groups side by side, unless `args` has more than a selection."""
    others = [arg for arg in args if arg not in SELECTIONS]

    def command(group: Sequence[str]) -> list[str]:
        # A process holds one host, on the CPU or on the card, so the CUDA tests have one of their own.
        on_card = any(Path(arg).as_posix().removeprefix(f"{ROOT.as_posix()}/").startswith(CUDA_TESTS) for arg in group)
        options = [word for arg in args if arg in SELECTIONS for word in ("-m", SELECTIONS[arg])]
        return [str(python), "-m", "devkit.cuda_tests" if on_card else "pytest", *options, *group]

    run(*command(others)) if others else run_side_by_side(*map(command, groups))


def run_side_by_side(first: list[str], *others: list[str]) -> None:
    """Much of the suite waits on one core. The output of the others follows that of the first."""
    # With more threads than cores, OpenMP's waiting threads take the time of the working ones.
    os.environ["OMP_NUM_THREADS"] = "1"
    with ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in others]
        processes = [
            stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT))
            for command, output in zip(others, outputs, strict=True)
        ]
        statuses = [subprocess.call(first, cwd=ROOT), *(process.wait() for process in processes)]
        for output in outputs:
            output.seek(0)
            shutil.copyfileobj(output, sys.stdout.buffer)
    if any(statuses):
        sys.exit(1)


def run_script(python: str | Path, script: str, args: list[str]) -> None:
    """Run a script that can import `devkit`, from the caller's folder, where relative paths in `args` start."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    run(python, ROOT / script, *args, cwd=Path.cwd())


def demo(args: list[str]) -> None:
    set_up()
    run_script(PYTHON, "devkit/demo.py", args)


def families(args: list[str]) -> None:
    set_up()
    run(PYTHON, "-m", "devkit.survey.command", *args)


def bench(args: list[str]) -> None:
    set_up()
    run_script(PYTHON, "benchmarks/run.py", args)


def gpu_check(args: list[str]) -> None:
    is_local = any(arg.startswith("--pack") or arg.removeprefix("--device=") == "mock" for arg in args)
    if is_local:
        set_up()
        host.fetch_aimdo(PYTHON)
    run_script(PYTHON if is_local else sys.executable, "benchmarks/gpu_check.py", args)


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "demo": demo,
    "test": test,
    "stack": stack,
    "families": families,
    "bench": bench,
    "gpu-check": gpu_check,
}


def main(argv: list[str]) -> None:
    if not argv or argv[0] not in COMMANDS:
        print(__doc__)
        sys.exit(0 if argv[:1] in (["-h"], ["--help"]) else 2)
    try:
        COMMANDS[argv[0]](argv[1:])
    except (host.HostError, StackError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
