"""Prints each table when it is ready, and keeps all of them in a JSON file."""

import json
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, path: Path) -> None:
        import torch

        from kiln.engine.runtime.engine import DEFAULT

        self._path = path
        self._tables: dict[str, Any] = {}
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        self.add("machine", {name: DEFAULT.backend(device).facts})

    def add(self, title: str, rows: dict[str, dict[str, Any]]) -> None:
        self._tables[title] = rows
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self._tables, indent=1), encoding="utf-8")
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        cells = [[title, *columns], *([name, *(_text(row.get(c)) for c in columns)] for name, row in rows.items())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells), end="\n\n", flush=True)


def _text(value: Any) -> str:
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
