"""A node pack without nodes. It gives the host's largest encoders fewer layers, so that its loaders take small files.

The host fixes their sizes in config files: T5-XXL alone would need 9 GB and half a minute for each prompt.
"""

import json
from pathlib import Path
from typing import Any

import comfy.clip_vision
import comfy.sd1_clip

# By the name of the host's config file.
CHANGES = json.loads(Path(__file__).with_name("changes.json").read_text(encoding="utf-8"))
NODE_CLASS_MAPPINGS: dict[str, type] = {}


def _shallow(config: Any) -> Any:
    if isinstance(config, str) and (changes := CHANGES.get(Path(config).name)):
        return json.loads(Path(config).read_text(encoding="utf-8")) | changes
    return config


def _text_init(self: Any, *args: Any, textmodel_json_config: Any = None, **kwargs: Any) -> None:
    _host_text_init(self, *args, textmodel_json_config=_shallow(textmodel_json_config), **kwargs)


def _vision_init(self: Any, json_config: Any) -> None:
    _host_vision_init(self, _shallow(json_config))


_host_text_init, comfy.sd1_clip.SDClipModel.__init__ = comfy.sd1_clip.SDClipModel.__init__, _text_init
_host_vision_init = comfy.clip_vision.ClipVisionModel.__init__
comfy.clip_vision.ClipVisionModel.__init__ = _vision_init
