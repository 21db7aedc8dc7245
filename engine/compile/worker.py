"""The server's handle on one worker process."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from .. import forks, settings
from ..backends.base import Backend
from ..errors import PassingError, RejectedError, WorkerLostError
from ..ir import operators
from ..ir.program import Program
from ..report.stats import log

_POLL_S = 0.2
_END_S = 2
# A child forked in mid-start would keep the pipe open on which `Popen` waits for the start to succeed.
_starting = forks.new_lock(delays_fork=True)


class WorkerMemoryError(PassingError):
    """The worker lived, but could not get the memory to compile."""


class WorkerEndedError(WorkerLostError):
    """The worker crashed, or something killed it."""


class Worker:
    def __init__(self) -> None:
        self.low_priority = False
        self._killed = False
        self._scratch = Path(tempfile.mkdtemp(prefix="kiln-", dir=settings.temporary_dir()))
        self._log = self._scratch / "worker.log"
        environment = os.environ | {
            "PYTHONUTF8": "1",
            # Whether a compiler's failure may pass is told from its words.
            "LANGUAGE": "en",
            "VSLANG": "1033",
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._scratch.parent)),
            "KILN_KEY_FILE": str(settings.key_file()),
            # Inductor's files go with the worker, and it trusts none that it did not write.
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch),
            "TRITON_CACHE_DIR": str(self._scratch / "triton"),
            # A pool of compile processes would start by importing the worker's own main module again.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if not shutil.which("openssl"):
            # Inductor hashes its precompiled header with that program, and fails every build without it.
            environment["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
        with _starting, self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("worker_main.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
            forks.reset_in_child(self, Worker._disown)
        with suppress(OSError):
            # If memory runs out, Linux is to end the worker and not the server.
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000", encoding="ascii")
        with suppress(OSError):
            # Paths travel as bytes, because the worker is in UTF-8 mode whatever the server's locale.
            self._send([os.fsencode(os.path.abspath(entry)) for entry in sys.path])

    def set_priority(self, low: bool) -> None:
        """Only Windows, and Linux among its sessions, are sure to give it back. So `low_priority` stays true."""
        self.low_priority |= low
        level = getattr(psutil, "IDLE_PRIORITY_CLASS", 19) if low else getattr(psutil, "NORMAL_PRIORITY_CLASS", 0)
        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            # On Linux each thread has its own.
            threads = [psutil.Process(each.id) for each in process.threads()] if sys.platform == "linux" else []
            for each in (process, *threads, *process.children(recursive=True)):
                each.nice(level)
        with suppress(OSError):
            # Desktop Linux shares the processor among sessions first, and the worker is one of its own.
            Path(f"/proc/{self._process.pid}/autogroup").write_text(str(level), encoding="ascii")

    def _disown(self) -> None:
        """The worker is the parent's, and has to see its pipe close when the parent ends."""
        self._killed, self._process.returncode = True, 0
        with open(os.devnull, "r+b") as nowhere:
            for pipe in (self._process.stdin, self._process.stdout):
                # Closing would send what is buffered, and wait for a lock that a lost thread may hold.
                if pipe and not pipe.closed:
                    os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)

    @property
    def alive(self) -> bool:
        # A process takes a moment to end after it is killed.
        return not self._killed and self._process.poll() is None

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def build(self, backend: Backend, program: Program, autotune: bool, poll: Callable[[], None]) -> bytes:
        """Another thread calls `poll` from time to time meanwhile."""
        assert self._process.stdout
        limit = settings.compile_timeout()
        deadline, ended = time.monotonic() + limit, threading.Event()

        def watch() -> None:
            while not ended.wait(_POLL_S):
                self.kill() if time.monotonic() > deadline else poll()

        threading.Thread(target=watch, name="kiln-watch", daemon=True).start()
        try:
            folders = [folder and os.fsencode(folder) for folder in (settings.cache_dir(), settings.dump_dir())]
            modules = operators.modules_for(program)
            self._send((backend.kind, backend.device, tuple(program), autotune, modules, *folders))
            outcome, result, details = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            if time.monotonic() > deadline:
                raise WorkerLostError(
                    f"the compiler did not finish in {limit:g} s. Raise KILN_COMPILE_TIMEOUT if it needs longer."
                ) from None
            raise WorkerEndedError(self._cause_of_end()) from None
        finally:
            ended.set()
        if outcome == "built":
            return bytes(result)
        log.debug("Kiln could not compile a graph:\n%s", details)
        kind = {"no memory": WorkerMemoryError, "rejected": RejectedError}.get(outcome, PassingError)
        raise kind(f"the compiler failed ({result})")

    def _cause_of_end(self) -> str:
        code, said = self._process.wait(), ""
        with suppress(OSError):
            said = self._log.read_text(encoding="utf-8", errors="replace")[-4000:].strip()
        log.debug("Kiln's worker said:\n%s", said)
        if code == 1 and "Traceback" in said:
            return f"the compiler's process ended ({said.splitlines()[-1][:300]}). After an update, restart."
        return f"the compiler's process ended (exit code {code}), perhaps for lack of memory."

    def kill(self) -> None:
        """Safe from any thread. A `build` in progress then raises."""
        self._killed = True
        # Until the process is waited for, its number cannot go to another.
        if self._process.returncode is not None:
            return
        if sys.platform != "win32":
            # The group also holds the compilers of a worker that something else has killed.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            return
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()

    def wait(self) -> None:
        """After `kill`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_END_S)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
