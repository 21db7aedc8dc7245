"""The host's `models/compiled_graphs` folder. A name given to a node never leads out of it."""

import os
import re
from pathlib import Path

import folder_paths

from ...errors import GraphFileError
from . import contract

FOLDER = "compiled_graphs"
SUFFIX = ".safetensors"
_MAX_NAME_BYTES = 120
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|\.\.|^\.|\.$')
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


def register() -> None:
    """Folders from extra_model_paths.yaml are there already, with no file types set."""
    if contract.problem(contract.FILES):
        return
    folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))
    folder_paths.folder_names_and_paths[FOLDER][1].add(SUFFIX)


def listing() -> list[str]:
    return [] if contract.problem(contract.FILES) else list(folder_paths.get_filename_list(FOLDER))


def file_name(name: str) -> str:
    """The file for a name as typed, with or without its ending."""
    stem = re.sub(f"{re.escape(SUFFIX)}$", "", name.strip(), flags=re.IGNORECASE).strip()
    if not stem or _FORBIDDEN.search(stem) or _WINDOWS_DEVICES.fullmatch(stem) or len(stem.encode()) > _MAX_NAME_BYTES:
        raise GraphFileError(
            f"{name[:80]!r} cannot name a graph file. Use a plain name of up to {_MAX_NAME_BYTES} bytes, such as "
            'sdxl-1024, with no folder, no "..", none of < > : " / \\ | ? * and no device name such as NUL.'
        )
    return stem + SUFFIX


def path_of(name: str) -> Path:
    """The file that has this name, or else where it would be saved. Only listed files may lie in subfolders."""
    if problem := contract.problem(contract.FILES):
        raise GraphFileError(problem)
    # A workflow from Windows names a subfolder with a backslash.
    listed = {entry.replace("\\", "/"): entry for entry in listing()}
    *folders, last = name.replace("\\", "/").split("/")
    for folder in folders:
        if not folder or _FORBIDDEN.search(folder):
            file_name(name)
    relative = listed.get(name.replace("\\", "/")) or os.path.join(*folders, file_name(last))
    return Path(
        folder_paths.get_full_path(FOLDER, relative) or Path(folder_paths.get_folder_paths(FOLDER)[0], relative)
    )
