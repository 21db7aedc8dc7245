"""A C++ compiler that counts its starts and can be made to hang or fail, and ways to watch the worker."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# Only graphs are broken. Inductor also starts the compiler to ask its version and to prepare a header.
_SCRIPT = """#!/bin/sh
here={folder}
echo >> "$here/starts"
for argument; do
  case "$argument" in *.cpp) if grep -q '_body::kernel' "$argument"; then
    echo $$ >> "$here/graphs"
    number=$(wc -l < "$here/graphs")
    if [ $number -gt "$(cat "$here/allowed")" ]; then
      if [ -e "$here/fail" ]; then echo "error: out of order" >&2; exit 1; fi
      echo $$ > "$here/hanging"
      while [ $number -gt "$(cat "$here/allowed")" ]; do sleep 0.1; done
    fi
  fi;; esac
done
exec {compiler} "$@"
"""


class Compiler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        chosen = os.environ.get("CXX")
        name = "clang++" if sys.platform == "darwin" else "g++"
        self.path = folder / name
        # Under its usual name it finds the header and the libraries that earlier tests have built.
        self.environment = {"CXX": str(self.path)} if chosen else {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        folder.mkdir(parents=True, exist_ok=True)
        real = shutil.which(chosen or name) or "false"
        self.path.write_text(_SCRIPT.format(folder=shlex.quote(str(folder)), compiler=shlex.quote(real)), "utf-8")
        self.path.chmod(0o755)
        self.work()

    def _lines(self, name: str) -> list[str]:
        file = self._folder / name
        return file.read_text().splitlines() if file.exists() else []

    @property
    def starts(self) -> int:
        return len(self._lines("starts"))

    @property
    def graphs(self) -> int:
        """The graphs that it was asked to build. One with no kernel of its own does not reach the compiler."""
        return len(self._lines("graphs"))

    def _set(self, after: int, fails: bool = False) -> None:
        for name in ("hanging", "fail"):
            (self._folder / name).unlink(missing_ok=True)
        if fails:
            (self._folder / "fail").touch()
        (self._folder / "next").write_text(str(self.graphs + after))
        (self._folder / "next").replace(self._folder / "allowed")

    def work(self) -> None:
        self._set(10**6)

    def hang(self, after: int = 0) -> None:
        """Finishes the graphs that it has begun, and `after` more."""
        self._set(after)

    def fail(self) -> None:
        self._set(0, fails=True)

    def wait_until_it_hangs(self) -> psutil.Process:
        return psutil.Process(int(until(lambda: self._lines("hanging"))[0]))


def until(result: Callable[[], Any], seconds: float = 150) -> Any:
    """The first result that is true."""
    deadline = time.monotonic() + seconds
    while not (value := result()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {value!r} after {seconds} s")
        time.sleep(0.05)
    return value


def hurry(pid: int | None = None) -> None:
    """Raises the priority of a process's workers where that is allowed: a busy machine would starve them."""
    for worker in workers_of(pid):
        with suppress(OSError):
            Path(f"/proc/{worker.pid}/autogroup").write_text("0")
        with suppress(psutil.Error):
            for process in (worker, *worker.children(recursive=True)):
                process.nice(0)


def has_ended(process: psutil.Process) -> bool:
    """An orphan in a container may stay a zombie for good."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers_of(pid: int | None = None) -> list[psutil.Process]:
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if any(part.endswith("worker_main.py") for part in child.cmdline()):
                found.append(child)
    return found
