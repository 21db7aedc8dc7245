"""Saved graph files: a safetensors container whose signed manifest lists each graph with its hash."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import GraphFileError, first_line
from ..files import write_atomically
from . import signing

FORMAT = 1
MANIFEST_KEY = "kiln.manifest"
SIGNATURE_KEY = "kiln.signature"
_GRAPH_NAME = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{8})?")


@dataclass(frozen=True)
class Part:
    """The graphs of one model, such as the diffusion model or the VAE."""

    model: str
    architecture: str
    machine: dict[str, str]
    # The SHA-256 of each graph, by name.
    graphs: dict[str, str]


def parse_manifest(text: str) -> dict[str, Part]:
    """The parts by role. Fields that it does not know are passed over, so later releases may add some."""
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        manifest = None
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is int and version > FORMAT:
        raise GraphFileError(f"it has format {version}, and this Kiln reads up to {FORMAT}. Update Kiln.")
    parts = manifest.get("parts") if type(version) is int and version == FORMAT else None
    if not isinstance(parts, dict) or not all(map(_is_part, parts.values())):
        raise GraphFileError("its manifest is damaged. Save the graphs again.")
    return {role: Part(**{name: part[name] for name in Part.__annotations__}) for role, part in parts.items()}


def _is_part(part: Any) -> bool:
    def is_text_table(table: Any) -> bool:
        return isinstance(table, dict) and all(isinstance(value, str) for value in table.values())

    return (
        isinstance(part, dict)
        and all(isinstance(part.get(name), str) for name in ("model", "architecture"))
        and all(is_text_table(part.get(name)) for name in ("machine", "graphs"))
        and all(map(_GRAPH_NAME.fullmatch, part["graphs"]))
    )


def write(path: Path, parts: Mapping[str, Part], payloads: Mapping[str, bytes]) -> None:
    import safetensors.torch

    manifest = json.dumps({"format": FORMAT, "parts": {role: asdict(part) for role, part in parts.items()}})
    tensors = {name: torch.frombuffer(bytearray(payload), dtype=torch.uint8) for name, payload in payloads.items()}
    metadata = {MANIFEST_KEY: manifest, SIGNATURE_KEY: signing.sign(MANIFEST_KEY.encode(), manifest.encode()).hex()}
    try:
        write_atomically(path, safetensors.torch.save(tensors, metadata))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "this system's locale cannot spell the name")
        raise GraphFileError(f"Kiln could not write {path} ({cause}). Any earlier file there is unchanged.") from error


def _open(path: Path) -> Any:
    import safetensors

    if not os.path.isfile(path):
        raise GraphFileError("the file is missing. Copy it there, or save the graphs again.")
    try:
        return safetensors.safe_open(str(path), framework="numpy")
    except Exception as error:
        raise GraphFileError(f"it is damaged or not a Kiln graph file ({first_line(error)}).") from error


def read_parts(path: Path) -> dict[str, Part]:
    """Reads the header alone, and nothing in it is believed before its signature is checked."""
    with _open(path) as file:
        metadata = file.metadata() or {}
    if MANIFEST_KEY not in metadata:
        raise GraphFileError("it is not a Kiln graph file. Was a checkpoint picked by mistake?")
    manifest = metadata[MANIFEST_KEY]
    try:
        signature = bytes.fromhex(metadata.get(SIGNATURE_KEY, ""))
    except ValueError:
        signature = b""
    try:
        signed = signing.is_signed(signature, MANIFEST_KEY.encode(), manifest.encode())
    except signing.SigningKeyError as error:
        raise GraphFileError(str(error)) from error
    if not signed:
        raise GraphFileError(
            "it was signed with another key, or changed since. If you trust the machine that made it, use its key too."
        )
    return parse_manifest(manifest)


def read_graphs(path: Path, part: Part) -> dict[str, bytes]:
    with _open(path) as file:
        try:
            payloads = {name: file.get_tensor(name).tobytes() for name in part.graphs}
        except Exception as error:
            raise GraphFileError(f"it is damaged ({first_line(error)}). Save the graphs again.") from error
    if any(hashlib.sha256(payload).hexdigest() != part.graphs[name] for name, payload in payloads.items()):
        raise GraphFileError("its graphs do not match their signature. Save them again.")
    return payloads
