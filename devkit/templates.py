"""The shipped workflow templates, and the few changes that let them run on seeded models."""

import json
import re
from typing import Any

from .paths import ROOT
from .prompts import Prompt
from .template_files import STAND_INS

FOLDER = ROOT / "workflows"
NAMES = sorted({file.stem for file in (*FOLDER.glob("*.json"), *FOLDER.glob("api/*.json"))})

# Landscape 1216x832 gets a size of its own. Everything else gets the size that other tests compile anyway.
_WIDE = 1216
_COUNTS = {"steps": 2, "video_frames": 3, "length": 5}
_STEP_MARKS = ("start_at_step", "end_at_step")


def ui(name: str) -> dict[str, Any]:
    return dict(json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")))


def api(name: str) -> Prompt:
    return dict(json.loads((FOLDER / "api" / f"{name}.json").read_text(encoding="utf-8")))


def small_value(name: str, value: Any) -> Any:
    """What a test puts in an input: it changes file names, sizes and step counts, and nothing else."""
    if isinstance(value, list):
        return value
    if value in STAND_INS:
        return STAND_INS[value]().name
    if name in ("width", "height"):
        return 96 if (name, value) == ("width", _WIDE) else 64
    if name == "resolutions":
        return re.sub(r"(\d+)x\d+", lambda size: f"{small_value('width', int(size[1]))}x64", value)
    if name in _STEP_MARKS:
        return value // 10  # the hand-over of a 20-step run
    return _COUNTS.get(name, value)


def small(name: str) -> Prompt:
    prompt = api(name)
    for node in prompt.values():
        node["inputs"] = {key: small_value(key, value) for key, value in node["inputs"].items()}
    return prompt
