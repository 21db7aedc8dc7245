"""A real ComfyUI server on a loopback port, with a base directory of its own."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from . import card
from .events import Event, follow
from .host import find_host, is_pinned
from .paths import MODELS, ROOT

if TYPE_CHECKING:
    import torch

Json = dict[str, Any]

MODEL_KINDS = ("checkpoints", "controlnet", "diffusion_models", "loras", "text_encoders", "vae")
BOOT_SECONDS = 180
RUN_SECONDS = 900

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback never goes through a proxy


class HttpError(RuntimeError):
    """The server answered with an error status, as it does for a prompt that fails validation."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(f"HTTP {status}: {body}")
        self.status, self.body = status, body


class PromptError(RuntimeError):
    """A prompt failed or was interrupted. `entry` is its history entry."""

    def __init__(self, entry: Json) -> None:
        messages = dict(entry["status"]["messages"])
        self.entry, self.interrupted = entry, "execution_interrupted" in messages
        if error := messages.get("execution_error"):
            super().__init__(f"{error['node_type']}: {error['exception_message']}")
        else:
            super().__init__("The prompt was interrupted.")


class Server:
    """Use as a context manager. After `stop()`, `start()` boots it again on the same base directory.

    base         the base directory; by default a temporary one, removed on exit
    pack         this pack's folder name under custom_nodes, or None for a server without Kiln
    packs        more node packs, by folder name; devkit/pack is always there
    args, env    added to the command line and the environment; None in `env` removes a variable
    host         a pinned version or a ComfyUI folder
    models       a shared folder with a subfolder for each kind of model
    model_paths  more folders, by kind of model
    """

    def __init__(
        self,
        base: Path | None = None,
        *,
        pack: str | None = "ComfyUI-Kiln",
        packs: Mapping[str, Path] | None = None,
        args: Sequence[str] = (),
        env: Mapping[str, str | None] | None = None,
        host: Path | None = None,
        models: Path = MODELS,
        model_paths: Mapping[str, Path] | None = None,
        cpu: bool = True,
    ) -> None:
        self.host = host.resolve() if host else find_host()
        self.base = (base or Path(tempfile.mkdtemp(prefix="kiln-server-"))).resolve()
        self.log_file = self.base / "server.log"
        self.url = ""
        self.args = [*(["--cpu"] if cpu else []), *args]
        self.env = dict(env or {})
        self._temporary = base is None
        self._packs = {"devkit": ROOT / "devkit" / "pack", **({pack: ROOT} if pack else {}), **(packs or {})}
        if card.is_mock() and not cpu:
            self._packs["card"] = ROOT / "devkit" / "card" / "pack"
        self._model_paths = {
            "shared": {kind: str(models.resolve() / kind) for kind in MODEL_KINDS},
            "extra": {kind: str(folder.resolve()) for kind, folder in (model_paths or {}).items()},
        }
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Server:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if self._temporary:
            shutil.rmtree(self.base, ignore_errors=True)

    @property
    def pid(self) -> int:
        assert self._process is not None, "the server is not running"
        return self._process.pid

    def log(self) -> str:
        """All that the server has printed since it last started."""
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def start(self) -> None:
        self._lay_out()
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        with self.log_file.open("wb") as log:
            self._process = subprocess.Popen(
                self._command(port), cwd=self.base, env=self._environment(), stdout=log, stderr=subprocess.STDOUT
            )
        self._poll(self._answers, BOOT_SECONDS, "start")

    def stop(self) -> None:
        """End the server, and whatever it started and left running."""
        if self._process is None:
            return
        children = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children(recursive=True)
        self._process.kill()
        self._process.wait()
        self._process = None
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()

    def get(self, path: str) -> Any:
        """The parsed answer if it is JSON, else its bytes. Raises HttpError."""
        return self._request(path, None)

    def post(self, path: str, body: Any = None) -> Any:
        """Like `get`. Bytes are sent as they are, and anything else as JSON."""
        return self._request(path, body if isinstance(body, bytes) else json.dumps(body or {}).encode())

    def queue(self, prompt: Json, **fields: Any) -> str:
        """Queue a prompt and return its id. `fields`, such as client_id or extra_data, join the request."""
        # Without a client, old hosts leave the outputs of cached nodes out of the history.
        return self.post("/prompt", {"prompt": prompt, "client_id": "devkit", **fields})["prompt_id"]

    def wait(self, prompt_id: str, timeout: float = RUN_SECONDS) -> Json:
        """A prompt's history entry once it has ended, however it ended."""
        return self._poll(lambda: self.get(f"/history/{prompt_id}").get(prompt_id), timeout, "finish the prompt")

    def run(self, prompt: Json, timeout: float = RUN_SECONDS) -> Json:
        """Run a prompt and return its history entry. Raises PromptError."""
        return _succeeded(self.wait(self.queue(prompt), timeout))

    def watch(
        self, prompt: Json, on_event: Callable[[Event], None] | None = None, timeout: float = RUN_SECONDS
    ) -> tuple[Json, list[Event]]:
        """Like `run`, but also return the websocket's events. `on_event` sees each as it comes, and may interrupt."""
        prompt_id, events = follow(self.url, lambda client: self.queue(prompt, client_id=client), on_event, timeout)
        return _succeeded(self.wait(prompt_id, timeout)), events

    def files(self, entry: Json, kind: str, node: str | None = None) -> list[Path]:
        """The "latents" or "images" that a prompt saved, from one node or from all."""
        outputs = [output for name, output in entry["outputs"].items() if node in (None, name)]
        return [self.base / f["type"] / f["subfolder"] / f["filename"] for out in outputs for f in out.get(kind, ())]

    def latent(self, entry: Json, node: str | None = None) -> torch.Tensor:
        """What a prompt's SaveLatent node saved. Name the node if there are several."""
        from safetensors.torch import load  # here, so that a client that reads no tensors never imports torch

        (file,) = self.files(entry, "latents", node)
        return load(file.read_bytes())["latent_tensor"]

    def status(self) -> Json:
        return self.get("/kiln/status")

    def interrupt(self) -> None:
        self.post("/interrupt")

    def _lay_out(self) -> None:
        (self.base / "custom_nodes").mkdir(parents=True, exist_ok=True)
        for name, folder in self._packs.items():
            _install(folder.resolve(), self.base / "custom_nodes" / name)
        # The host only notices new files in folders that existed when it first looked.
        for folder_name in self._model_paths["shared"].values():
            Path(folder_name).mkdir(parents=True, exist_ok=True)
        (self.base / "model_paths.yaml").write_text(json.dumps(self._model_paths), encoding="utf-8")  # JSON is YAML

    def _command(self, port: int) -> list[str]:
        no_scan = "--disable-assets-autoscan"  # old hosts index every model file unless told not to
        scans = no_scan in (self.host / "comfy" / "cli_args.py").read_text(encoding="utf-8")
        # An offline machine may lack the front end, without which the host refuses to start.
        headless = [] if importlib.util.find_spec("comfyui_frontend_package") else ["--front-end-root", str(self.base)]
        return [
            *(sys.executable, str(self.host / "main.py"), "--listen", "127.0.0.1", "--port", str(port)),
            *("--base-directory", str(self.base), "--extra-model-paths-config", str(self.base / "model_paths.yaml")),
            *("--database-url", "sqlite:///:memory:"),  # the default is inside the host's own folder
            # A user's extra_model_paths.yaml can bring in their other packs, whatever the base directory.
            *("--disable-all-custom-nodes", "--whitelist-custom-nodes", *self._packs),
            *("--disable-api-nodes", *([no_scan] if scans else []), *headless, *self.args),
        ]

    def _environment(self) -> dict[str, str]:
        env: dict[str, str | None] = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        # A real install does not have the pack on its path, and an absolute import must fail here as it would there.
        paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        env["PYTHONPATH"] = os.pathsep.join(path for path in paths if path != str(ROOT)) or None
        if not is_pinned(self.host):
            env["PYTHONDONTWRITEBYTECODE"] = "1"
        return {name: value for name, value in {**env, **self.env}.items() if value is not None}

    def _request(self, path: str, body: bytes | None) -> Any:
        request = urllib.request.Request(self.url + path, body, {"Content-Type": "application/json"})
        try:
            with _http.open(request, timeout=RUN_SECONDS) as response:
                content = response.read()
                return json.loads(content) if response.headers.get_content_type() == "application/json" else content
        except urllib.error.HTTPError as error:
            raise HttpError(error.code, error.read().decode(errors="replace")) from None

    def _answers(self) -> bool:
        return self.get("/queue") is not None

    def _poll(self, result: Callable[[], Any], timeout: float, goal: str) -> Any:
        assert self._process is not None, "the server is not running"
        started = time.monotonic()
        while (waited := time.monotonic() - started) < timeout:
            if (code := self._process.poll()) is not None:
                raise RuntimeError(f"ComfyUI exited with {code} and did not {goal}:\n{self.log()[-4000:]}")
            with contextlib.suppress(OSError):  # not listening yet, or dying
                if value := result():
                    return value
            time.sleep(min(0.01 + waited / 20, 0.2))  # quick for short runs, without slowing long ones
        raise TimeoutError(f"ComfyUI did not {goal} in {timeout} s:\n{self.log()[-4000:]}")


def _succeeded(entry: Json) -> Json:
    if entry["status"]["status_str"] != "success":
        raise PromptError(entry)
    return entry


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _install(pack: Path, target: Path) -> None:
    """A copy, because a link to the checkout would make a circle of any base directory that lies inside it."""
    if pack != target:
        shutil.rmtree(target, ignore_errors=True)

        def unneeded(folder: str, names: list[str]) -> list[str]:
            tooling = ("benchmarks", "devkit", "docs", "tests") if Path(folder) == pack else ()
            return [name for name in names if name.startswith(".") or name in tooling]

        shutil.copytree(pack, target, ignore=unneeded)
