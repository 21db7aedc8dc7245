"""Each rank issues the collectives that it would without Kiln, however often it verifies or audits."""

import json
import os
import subprocess
import sys

import pytest
import torch

from devkit.paths import ROOT

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32" or not torch.distributed.is_available(), reason="needs gloo"),
]

_RANK = """
import json, sys
from unittest import mock
import diffusers, torch
from devkit.paths import import_kiln
kiln = import_kiln()
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, noise, seeded

rank = int(sys.argv[1])
torch.set_grad_enabled(False)
torch.manual_seed(0)
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)

def errors(model, expected):
    kiln.free_cache()
    before, found = kiln.status()["counters"]["graph_calls"], []
    for step in range(4):
        if step == 2 and rank:
            kiln.free_cache(disk=True)
        found.append(relative_error(model(), expected))
    return max(found), kiln.status()["counters"]["graph_calls"] - before

flux = diffusers.FluxTransformer2DModel(
    in_channels=16, num_layers=2, num_single_layers=2, attention_head_dim=16, num_attention_heads=4,
    joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 6, 6),
).eval()
inputs = dict(
    hidden_states=noise(1, 64, 16), encoder_hidden_states=noise(1, 8, 32), pooled_projections=noise(1, 32),
    timestep=torch.ones(1), img_ids=torch.rand(64, 3), txt_ids=torch.zeros(8, 3), return_dict=False,
)
expected = flux(**inputs)[0]
# diffusers asks for an accelerator while it sets this up, and needs none afterwards.
with mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
    with mock.patch("torch.accelerator.device_count", lambda: 1):
        flux.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
kiln.compile_module(flux)
results = {"ulysses": errors(lambda: flux(**inputs)[0], expected)}

@torch.library.custom_op("pack::summed", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    torch.distributed.all_reduce(x := x.clone())
    return x

summed.register_fake(torch.empty_like)

class InOperator(Residual):
    def forward(self, x):
        return summed(super().forward(x))

class InPlace(Residual):
    def forward(self, x):
        torch.distributed.all_reduce(y := super().forward(x))
        return y

for kind in (InOperator, InPlace):
    model, x = kiln.compile_module(seeded(Stack(kind(), kind()))), noise(4, 64, seed=rank)
    results[kind.__name__] = errors(lambda: model(x), model.forward(x))
print(json.dumps(results))
"""


def test_ranks_that_check_unequally_often_get_eagers_results(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _RANK, str(rank), tmp_path / "meeting"],
            cwd=ROOT,
            env=os.environ | {"KILN_CACHE_DIR": str(tmp_path / str(rank)), "KILN_AUDIT": audit},
            stdout=subprocess.PIPE,
        )
        for rank, audit in enumerate(("off", "all"))
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for output in outputs:
        results = json.loads(output.splitlines()[-1])
        assert len(results) == 3 and all(error < 1e-5 and calls for error, calls in results.values()), results
