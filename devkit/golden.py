"""Hashes of what the recorder writes. Saved graphs are named from that, so it must not change.

`python -m devkit.golden NAME...` prints the hashes of further cases, for tests/store/golden.json.
"""

import json
import sys
from typing import Any
from unittest import mock

import torch

from .host import import_host
from .models import load_case, load_vae, on_card, with_lora
from .models.checks import compiled
from .models.weights import noise
from .paths import import_kiln


def hashes(name: str) -> list[str]:
    """Of the exact and the shape-generic program of each kind of block. `name` is `vae`, or a family and its ways."""
    family, *ways = name.split()
    on_card.start_host() if "cuda" in ways else import_host()
    kiln = import_kiln()
    from kiln.engine.compile.resolver import Resolver
    from kiln.engine.errors import CompileError

    found: dict[str, str] = {}

    def note(self: Any, block: str, recorded: Any, trace_generic: Any) -> None:
        keyed = self.backend_for(recorded.device).keyed
        if (key := keyed(recorded).key()) not in found:
            generic = trace_generic() if "generic" in ways else None
            found[key] = f"{key[:12]} {keyed(recorded).outline()[:12]} {keyed(generic).key()[:12] if generic else '-'}"
        raise CompileError("only its program is wanted")

    kiln.free_cache()
    with mock.patch.object(Resolver, "request", note), torch.inference_mode():
        if family == "vae":
            compiled(load_vae("kl"), on_failure="fall back").decode(noise("latent", (1, 4, 4, 4), 0))
        else:
            case = load_case(family, dtype=torch.bfloat16 if "bf16" in ways else None)
            model = with_lora(case.model) if "lora" in ways else case.model
            case.sample(compiled(model, on_failure="fall back"), steps=1)
    kiln.free_cache()
    return sorted(found.values())


if __name__ == "__main__":
    print(json.dumps({name: hashes(name) for name in sys.argv[1:]}, indent=1))
