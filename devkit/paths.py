"""Where things are. Everything that development makes goes under the ignored `.dev` folder."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent
DEV = ROOT / ".dev"
MODELS = DEV / "models"


def import_kiln() -> ModuleType:
    """Import this checkout as the package `kiln`, whatever its folder is called."""
    if "kiln" not in sys.modules:
        spec = importlib.util.spec_from_file_location("kiln", ROOT / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["kiln"] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules["kiln"]
            raise
    return sys.modules["kiln"]
