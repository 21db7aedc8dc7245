"""The three ways to install Kiln, each from a fresh commit of the working tree and used from outside it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from devkit import pipelines, prompts
from devkit.meter import relative_error
from devkit.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]

ODD_NAME = "Kiln (копия) v0.1-main"
# With no index, pip can only use the torch that is there.
OFFLINE = ("--quiet", "--no-index", "--no-build-isolation")

USE = """
import json, runpy
import kiln, torch

pipelines = runpy.run_path("pipelines.py")
pipe = pipelines["build"]("sd15")
eager = pipelines["generate"](pipe)
compiled = pipelines["generate"](kiln.compile_pipe(pipe))
error = float((compiled - eager).norm() / eager.norm())
print(json.dumps({"error": error, "kiln": kiln.__file__, "torch": torch.__file__, **kiln.status()["counters"]}))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    result = subprocess.run([str(part) for part in command], cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", repository, cwd=folder)
    return next(folder.glob("kiln-*.whl"))


def test_the_wheel_holds_the_library_alone_and_asks_for_no_torch(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode().splitlines()
    tracked = run("git", "ls-files", "__*__.py", "engine", "nodes", "web", cwd=repository).splitlines()
    assert {name for name in names if ".dist-info/" not in name} == {f"kiln/{name}" for name in tracked}
    required = [line.split()[1] for line in metadata if line.startswith("Requires-Dist") and "extra" not in line]
    assert required == (ROOT / "requirements.txt").read_text(encoding="utf-8").split()
    assert not [name for name in required if "torch" in name]


@pytest.mark.wide
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install_compiles_a_pipeline(source, repository, wheel, tmp_path):
    import torch

    # A user's environment: it has torch and diffusers already, here by way of a path file.
    builder = venv.EnvBuilder(symlinks=os.name != "nt")
    builder.create(tmp_path / "env")
    python = builder.ensure_directories(tmp_path / "env").env_exe
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip())
    (packages / "theirs.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")

    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(python, "-m", "pip", "install", *OFFLINE, target, cwd=tmp_path)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"kiln", "theirs.pth"}
    assert "has all that it needs" in run(python, "-m", "kiln", "doctor", cwd=tmp_path)

    shutil.copy(pipelines.__file__, tmp_path)
    result = json.loads(run(python, "-c", USE, cwd=tmp_path).splitlines()[-1])
    assert Path(result["kiln"]).is_relative_to(packages) and result["torch"] == torch.__file__
    assert result["graph_calls"] > 0 and result["fallbacks"] == 0 and result["error"] < 1e-4


@pytest.mark.wide
def test_git_clone_under_any_name_compiles(repository, start_server, tmp_path):
    clone = tmp_path / "custom_nodes" / ODD_NAME
    run("git", "clone", "--quiet", repository, clone, cwd=tmp_path)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--dry-run", "-r", clone / "requirements.txt", cwd=tmp_path)
    assert "has all that it needs" in run(sys.executable, clone, "doctor", cwd=tmp_path)

    # Its own cache, in the default place, so that the worker too has to start from this folder.
    server = start_server(tmp_path, pack=None, packs={ODD_NAME: clone}, env={"KILN_CACHE_DIR": None})
    compiled = server.latent(server.run(prompts.sampling("wan", prompts.compile_model(on_failure="stop"))))
    status = server.status()
    assert status["counters"]["compiles"] > 0 and status["counters"]["graph_calls"] > 0
    assert Path(status["disk"]["path"]).is_relative_to(server.base / "user" / "__kiln")
    assert relative_error(compiled, server.latent(server.run(prompts.sampling("wan")))) < 1e-4
    assert not run("git", "status", "--porcelain", cwd=clone), "a later git pull would trip over these"


def test_the_registrys_own_parser_reads_the_project_file(host):
    from comfy_config.config_parser import extract_node_configuration

    config = extract_node_configuration(str(ROOT))
    assert (config.project.name, config.tool_comfy.display_name) == ("kiln", "Kiln")
    assert config.project.version and config.project.description
