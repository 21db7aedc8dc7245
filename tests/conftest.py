"""Imports, folders and fixtures for every test. Nothing here imports ComfyUI until a test asks for it."""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

sys.path.append(str(Path(__file__).resolve().parent.parent))

from devkit.host import import_host
from devkit.paths import ROOT, import_kiln

if TYPE_CHECKING:
    from devkit.server import Server


# These run with the shipped defaults, and so does every server of the fixtures below.
END_TO_END = ("server", "product")
# Other tests count graphs and calls, which must not depend on timings or on a build that no run has asked for.
PINNED = {"KILN_DISABLE": "never-slower", "KILN_PREBUILD": "0"}


class RootIsAFolder:
    """Stops pytest from importing the root's __init__.py a second time, under the name of the checkout."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path, parent: pytest.Collector) -> pytest.Dir | None:
        return pytest.Dir.from_parent(parent, path=path) if path.resolve() == ROOT else None


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(RootIsAFolder())
    # Triton lists as leaked whatever is still frozen at exit.
    config.add_cleanup(gc.unfreeze)
    # One cache for the whole run, servers included: a graph is compiled once, and never into the user's own cache.
    # KILN_TEST_FOLDER keeps it between runs, for daily work.
    folder = Path(os.environ.get("KILN_TEST_FOLDER") or tempfile.mkdtemp(prefix="kiln-tests-"))
    if not os.environ.get("KILN_TEST_FOLDER"):
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["KILN_CACHE_DIR"] = str(folder / "cache")
    os.environ["KILN_KEY_FILE"] = str(folder / "key")
    import_kiln()


def freeze_imports() -> None:
    """Each `free_cache` collects garbage, and would go through a million objects of the libraries."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish() -> None:
    freeze_imports()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    """Around the fixtures too, and passed on to the servers and processes that they start."""
    from devkit import workers

    mark = item.get_closest_marker("interpreted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_BACKEND", "interpreter" if mark and mark.args != (False,) else "inductor")
        for name, value in PINNED.items():
            patch.delenv(name, raising=False) if item.path.parent.name in END_TO_END else patch.setenv(name, value)
        if item.get_closest_marker("own_workers"):
            from kiln.engine.runtime.engine import DEFAULT

            if any(isinstance(thread.worker, workers.KeptWorker) for thread in DEFAULT.jobs._threads):
                DEFAULT.jobs.stop()
            workers.end_kept()
        else:
            patch.setattr("kiln.engine.compile.jobs.Worker", workers.start)
        return (yield)


@pytest.fixture
def nothing_cached(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    import_kiln().free_cache()
    # Sizes that earlier tests have met would make the first graph one for any size.
    monkeypatch.setattr("kiln.engine.runtime.engine.DEFAULT.graphs._first_shapes", {})
    yield
    import_kiln().free_cache()


@pytest.fixture(scope="session")
def host() -> Path:
    """ComfyUI in this process, on the CPU: after this, `import comfy.sd` and `import nodes` work."""
    return import_host()


def _servers(folders: pytest.TempPathFactory) -> Iterator[Callable[..., Server]]:
    from devkit.server import Server

    with contextlib.ExitStack() as running:

        def start(base: Path | None = None, env: dict | None = None, **options: object) -> Server:
            env = dict.fromkeys(PINNED) | (env or {})
            return running.enter_context(Server(base or folders.mktemp("server"), env=env, **options))

        yield start


@pytest.fixture
def start_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Server]]:
    """Starts servers that end with the test. Takes the arguments of `Server`."""
    yield from _servers(tmp_path_factory)


@pytest.fixture(scope="module")
def start_module_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Server]]:
    """The same, for servers that last until the end of the test file."""
    yield from _servers(tmp_path_factory)


@pytest.fixture(scope="session")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """One server for the whole run, on the interpreter. Its counters carry over, so compare differences."""
    for start in _servers(tmp_path_factory):
        yield start(env={"KILN_BACKEND": "interpreter"})
