"""A step under Ulysses on two processes: Kiln against eager and `compile_repeated_blocks`, which take turns."""

import os
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from devkit import ranks
from devkit.paths import import_kiln
from devkit.toys import noise, seeded

from . import in_process, scale

_PEER = "compile_repeated_blocks"


def race(rounds: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, KILN_CACHE_DIR=f"{folder}/cache", TORCHINDUCTOR_CACHE_DIR=folder),
    ):
        turns = ranks.on_ranks(2, _on_a_rank, rounds)[0]
    return {
        way: {
            "step s": statistics.median(turn[way] for turn in turns),
            "speed-up": statistics.median(turn["eager"] / turn[way] for turn in turns),
        }
        for way in turns[0]
    }


def _model() -> Any:
    import diffusers

    sizes = dict(num_layers=2, num_single_layers=4, num_attention_heads=scale.choose(6, 2), joint_attention_dim=64)
    ranks.split(model := seeded(diffusers.FluxTransformer2DModel(pooled_projection_dim=64, **sizes)), "ulysses")
    return model


def _on_a_rank(rounds: int) -> list[dict[str, float]]:
    kiln, tokens = import_kiln(), scale.choose(1024, 64)
    ways = {way: _model() for way in ("eager", _PEER, "Kiln")}
    ways[_PEER].compile_repeated_blocks()
    kiln.compile_module(ways["Kiln"], options={"sizes": "per-resolution"})
    given = dict(hidden_states=noise(1, tokens, 64), encoder_hidden_states=noise(1, 64, 64), timestep=torch.ones(1))
    given |= dict(pooled_projections=noise(1, 64), img_ids=noise(tokens, 3), txt_ids=torch.zeros(64, 3))

    def seconds(model: Any) -> float:
        dist.barrier()
        start = time.perf_counter()
        model(**given, return_dict=False)
        return time.perf_counter() - start

    # Kiln's guards settle in its first steps.
    turns = [{way: seconds(model) for way, model in ways.items()} for _ in range(3 + rounds)][3:]
    in_process.require_graphs()
    return turns
