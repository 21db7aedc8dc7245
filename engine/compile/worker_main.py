"""The worker process. It is started by path, so it never imports the server's `__main__` or the pack's nodes.

Messages are pickles on standard input and output. The first is the server's `sys.path`; each later one is a request.
"""

import gc
import importlib
import os
import pickle
import queue
import shutil
import sys
import threading
import traceback
import types
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_PACKAGE = "kiln_worker_engine"


def _listen(pipe: BinaryIO, requests: "queue.SimpleQueue[Any]", scratch: str) -> None:
    """The pipe closes when the server ends, however it ends. That must stop a compile in progress too."""
    import psutil

    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        try:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)


def main() -> None:
    # By default the collector takes a tenth of the time that importing the compiler does.
    gc.set_threshold(100_000)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:] = map(os.fsdecode, pickle.load(pipe))
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    package.__path__ = [str(Path(__file__).parents[1])]
    choose, flags, errors, ir = (
        importlib.import_module(f"{_PACKAGE}.{name}")
        for name in ("backends.choose", "ir.flags", "errors", "ir.program")
    )
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # Not before torch is imported: on Windows a blocked read of the pipe would hold up the loading of its libraries.
    threading.Thread(target=_listen, args=(pipe, requests, os.environ["TORCHINDUCTOR_CACHE_DIR"]), daemon=True).start()
    while True:
        kind, device, fields, autotune, operator_modules, cache_dir, dump_dir = requests.get()
        os.environ["KILN_CACHE_DIR"] = os.fsdecode(cache_dir)
        program = ir.Program(*fields)
        try:
            flags.adopt(program.flags)
            for module in operator_modules:
                importlib.import_module(module)
            backend = choose.create(kind, device)
            reply = ("built", backend.compile(program, autotune, dump_dir and Path(os.fsdecode(dump_dir))), "")
        except Exception as error:
            outcome = (
                "no memory"
                if errors.is_out_of_memory(error)
                else "failed"
                if errors.is_passing(error, device)
                else "rejected"
            )
            reply = (outcome, errors.first_line(error), traceback.format_exc())
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        # At once, so that the server finds this exit code when it finds the pipe closed.
        traceback.print_exc()
        os._exit(1)
