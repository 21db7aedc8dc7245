"""Graph files that an earlier release saved serve this one, with no compile. That release comes from git's history."""

import json

import pytest
import torch

from devkit import releases
from devkit.matrix import only
from devkit.paths import ROOT

# The last commit of each release that wrote graph files in a way of its own, with tuning choices that make its graphs
# call every kernel that it had.
_CHOICES = {
    **{f"convolution {side}x{side}x16x64": "winograd" for side in (8, 32)},
    **{f"linear torch.float32 {rows}x64x64": "matmul" for rows in (16, 256)},
    **{f"attention torch.float32 {tokens}x{tokens}x40": "onednn" for tokens in (64, 512)},
    "linear int8": "matmul",
}
RELEASES = {"f59ca35": _CHOICES, "bb7f03c": {}}
# The script's blocks, and what their saved graphs call.
CALLS = {
    ("f59ca35", "Block"): [b"kernels.winograd(", b"kernels.matmul("],
    ("f59ca35", "Quantised"): [b"kernels.matmul("],
    # Its smallest graph is one native call.
    ("f59ca35", "Small"): [b"kiln_direct"],
    # Its check of an index would abort the process.
    ("f59ca35", "Gathers"): [b"index out of bounds"],
    ("bb7f03c", "Block"): [],
    ("bb7f03c", "Quantised"): [],
    # It has a graph for each whole scale of an IP-Adapter.
    ("bb7f03c", "Adapter"): [],
}
USUAL = [("f59ca35", "Block"), ("bb7f03c", "Adapter")]

# Runs under both releases, from the root of each.
_SCRIPT = """
import json, sys, torch
from pathlib import Path
from devkit.paths import import_kiln
kiln = import_kiln()
from devkit.toys import seeded, noise

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.point = torch.nn.Conv2d(16, 64, 3, padding=1), torch.nn.Conv2d(64, 64, 1)

    def forward(self, x):
        tokens = self.point(self.wide(x)).tanh().flatten(2).transpose(1, 2)[:, None]
        return torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens) * 0.5

class Quantised(torch.nn.Module):
    def __init__(self):
        import comfy_kitchen
        super().__init__()
        self.register_buffer("weight", (noise(24, 16) * 30).to(torch.int8))
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return torch.ops.comfy_kitchen.int8_linear(x.flatten(2).mT.contiguous(), self.weight, self.scale, None, 0)

class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.point = torch.nn.Conv2d(16, 8, 1)

    def forward(self, x):
        return self.point(x).tanh() * 2

class Gathers(Small):
    def forward(self, x):
        index = (x[:, 0].abs() / 2).long() - (x[:, 1] > 9).long()
        return torch.nn.functional.embedding(index, self.point.weight[..., 0, 0]).tanh()

class Adapter(Small):
    def __init__(self):
        super().__init__()
        self.to_k_ip, self.scale = torch.nn.Identity(), [2]

    def forward(self, x):
        return x[:, :8] + self.scale[0] * self.point(x)

class Pipeline:
    pass

action, block, folder, choices = sys.argv[1:]
if action == "save" and json.loads(choices):
    from kiln.engine.cpu.tuning import Choices
    Choices(Path(folder, action)).path.write_text(choices)
pipe = Pipeline()
pipe.unet = seeded(globals()[block]())
kiln.compile_pipe(pipe, options={"on_failure": "stop"})
if action == "load":
    kiln.load_pipe(pipe, Path(folder, "graphs"))
with torch.no_grad():
    # The first size gets an exact graph and the second a generic one, which serves the third.
    torch.save([pipe.unet(noise(2, 16, side, side)) for side in (9, 40, 44)], Path(folder, action + ".pt"))
    if (action, block) == ("load", "Gathers"):
        for side, channel in ((9, 0), (44, 0), (44, 1)):
            try:
                pipe.unet(torch.zeros(2, 16, side, side).index_fill(1, torch.tensor(channel), 100))
            except IndexError:
                continue
            sys.exit("a bad index went unnoticed")
kiln.save_pipe(pipe, Path(folder, "graphs"))
print(json.dumps(kiln.status()["counters"]))
"""


def run(root, action, block, folder, choices):
    (folder / action).mkdir()
    arguments = action, block, folder, json.dumps(choices)
    counters = releases.run(root, _SCRIPT, *arguments, KILN_CACHE_DIR=folder / action, PYTHONPATH="")
    return counters, torch.load(folder / f"{action}.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "block"), only(USUAL, CALLS))
def test_saved_graphs_give_the_same_bits(commit, block, tmp_path):
    saving, expected = run(releases.unpack(commit, tmp_path), "save", block, tmp_path, RELEASES[commit])
    stored = (tmp_path / "graphs" / "unet.kiln.safetensors").read_bytes()
    assert not [call for call in CALLS[commit, block] if call not in stored]
    loading, actual = run(ROOT, "load", block, tmp_path, {})
    assert (loading["compiles"], loading["graph_calls"], loading["disk_loads"]) == (0, 3, saving["compiles"])
    assert all(map(torch.equal, actual, expected))
