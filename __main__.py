"""Checks whether this machine can run Kiln.

python -m kiln doctor                 installed with pip
python custom_nodes/FOLDER doctor     cloned into ComfyUI
"""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _import_folder(folder: Path) -> None:
    """A clone can have any name, and is not on the path."""
    spec = importlib.util.spec_from_file_location("kiln", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["kiln"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def main(arguments: list[str]) -> int:
    if arguments != ["doctor"]:
        print(__doc__)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    folder, package = Path(__file__).absolute().parent, __package__ or "kiln"
    if not __package__:
        _import_folder(folder)
    base = folder.parent.parent if folder.parent.name == "custom_nodes" else None
    if base:
        vars(importlib.import_module(f"{package}.engine.settings"))["home"] = base / "user" / "__kiln"
    # With --base-directory, custom_nodes lies apart from ComfyUI's code.
    places = (Path(place).absolute() for place in (os.environ.get("COMFYUI_DIR"), base, ".") if place)
    host = next((place for place in places if (place / "comfy" / "cli_args.py").is_file()), None)
    examine_host = functools.partial(importlib.import_module(f"{package}.engine.hosts.comfy.doctor").examine, host)
    further = [importlib.import_module(f"{package}.engine.self_test").examine, *[examine_host] * bool(host)]
    return int(importlib.import_module(f"{package}.engine.report.doctor").main(*further))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
