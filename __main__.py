"""Checks whether this machine can run Kiln.

python -m kiln doctor                 installed with pip
python custom_nodes/FOLDER doctor     cloned into ComfyUI
"""

import importlib
import importlib.util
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
    if folder.parent.name == "custom_nodes":
        vars(importlib.import_module(f"{package}.engine.settings"))["home"] = folder.parent.parent / "user" / "__kiln"
    return int(importlib.import_module(f"{package}.engine.doctor").main())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
