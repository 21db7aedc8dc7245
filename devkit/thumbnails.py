"""Draws each template's thumbnail from its own nodes and links: `python -m devkit.thumbnails`."""

import json
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from .paths import ROOT

_SIDE, _OVERSAMPLING = 400, 3
_GROUND, _NODE, _LINK, _KILN, _TEXT = "#1d1b1a", "#55514e", "#8a8480", "#f2823a", "#f5efe9"


def _wrapped(text: str, font: Any, width: float) -> str:
    lines = [""]
    for word in text.split():
        if lines[-1] and font.getlength(f"{lines[-1]} {word}") > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".strip()
    return "\n".join(lines)


def draw(workflow: dict[str, Any]) -> Image.Image:
    """The heading of its note, over its graph with Kiln's nodes in colour."""
    side = _SIDE * _OVERSAMPLING
    image, margin = Image.new("RGB", (side, side), _GROUND), side * 0.08
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(side * 0.075)
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    heading = _wrapped(note.splitlines()[0].lstrip("# "), font, side - 2 * margin)
    pen.multiline_text((margin, side * 0.16), heading, _TEXT, font, spacing=side * 0.015)
    boxes = {n["id"]: (*n["pos"], *n["size"]) for n in workflow["nodes"] if n["type"] != "MarkdownNote"}
    left, top = (min(box[axis] for box in boxes.values()) for axis in (0, 1))
    width = max(x + w for x, _, w, _ in boxes.values()) - left
    height = max(y + h for _, y, _, h in boxes.values()) - top
    scale = min((side - 2 * margin) / width, side * 0.46 / height)

    def point(node_id: int, across: float, down: float) -> tuple[float, float]:
        x, y, w, h = boxes[node_id]
        return margin + (x + w * across - left) * scale, side * 0.44 + (y + h * down - top) * scale

    for _, source, _, target, *_ in workflow["links"]:
        pen.line([point(source, 1, 0.5), point(target, 0, 0.5)], _LINK, _OVERSAMPLING)
    for node in (node for node in workflow["nodes"] if node["id"] in boxes):
        colour = _KILN if node["type"].startswith("Kiln") else _NODE
        pen.rounded_rectangle([point(node["id"], 0.06, 0), point(node["id"], 0.94, 1)], side * 0.008, colour)
    return image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)


def main(folder: Path = ROOT / "workflows") -> None:
    for file in folder.glob("*.json"):
        draw(json.loads(file.read_text(encoding="utf-8"))).save(file.with_suffix(".jpg"), quality=85)


if __name__ == "__main__":
    main()
