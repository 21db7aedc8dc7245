"""Replay under dynamic VRAM, with a model of several pages and a card that only counts."""

from contextlib import nullcontext

import pytest
import torch

from devkit.cuda_tests import in_new_process
from devkit.models import on_card
from devkit.toys import Stack, counted
from kiln.engine.options import Options
from kiln.engine.runtime import execution
from kiln.engine.runtime.engine import DEFAULT, Setup
from kiln.engine.runtime.runner import Runner

pytestmark = [pytest.mark.mock_card, pytest.mark.slow]

BLOCKS, WEIGHTS_MIB, STEPS = 16, 288, 7


def paged_model():
    import comfy.model_patcher
    import comfy.ops

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = comfy.ops.manual_cast.Linear(2048, 2048)
            self.layer.load_state_dict({"weight": torch.empty(2048, 2048), "bias": torch.empty(2048)}, assign=True)

        def forward(self, x):
            return x + self.layer(x).sin()

    class Model(Stack):
        def forward(self, x):
            # A comparison uploads the result, which is not what is counted here.
            return super().forward(x).mean(0)

    blocks = Model(*(Block() for _ in range(BLOCKS)))
    return comfy.model_patcher.ModelPatcherDynamic(blocks, torch.device("cuda", 0), torch.device("cpu"))


def uploads(room, is_compiled):
    """MiB in all steps but the first, and the last one's replays. `room` is in MiB beside the weights."""
    import comfy.model_management as management

    from devkit.card import control
    from kiln.engine.hosts.comfy.host import HOST

    with on_card.dynamic_vram(), torch.inference_mode(), counted() as rose:
        patcher, x = paged_model(), torch.empty(4096, 2048, device="cuda")
        management.load_models_gpu([patcher])
        runner, counts = Runner(HOST, patcher.model, Setup(Options("reduce-overhead"))), []
        rest = torch.cuda.mem_get_info()[0] - (WEIGHTS_MIB + room) * 2**20
        taken = torch.empty(rest, dtype=torch.uint8, device="cuda")
        for _ in range(STEPS):
            with runner.step("", x.device) if is_compiled else nullcontext():
                patcher.model(x)
            counts.append(control.counters())
        del taken
    assert rose["graph_calls"] == BLOCKS * STEPS * is_compiled
    DEFAULT.empty_pool()
    later = counts[-1] - counts[0]
    return (later["overlapped_bytes"] + later["serial_bytes"]) // 2**20, (counts[-1] - counts[-2])["replays"]


def under_pressure():
    on_card.start_host()
    import comfy_aimdo.control as aimdo

    from devkit.card import control

    found = {room: [uploads(room, False)[0], *uploads(room, True)] for room in (384, 900, 4000)}
    launch = execution.Compiled.__call__

    def short_of_memory(*args):
        # As when another program takes the card for a moment.
        aimdo.lib.set_simple_vram_headroom(2**40 if torch.cuda.is_current_stream_capturing() else 2**28)
        try:
            return launch(*args)
        finally:
            aimdo.lib.set_simple_vram_headroom(2**28)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution.Compiled, "__call__", short_of_memory)
        return found, uploads(4000, True), control.counters()["invalidated"]


def test_a_shortage_neither_spoils_a_capture_nor_costs_more_uploads_than_without_kiln():
    found, disturbed, invalidated = in_new_process(under_pressure, KILN_CARD_COUNT_ONLY=1)
    assert all(replayed <= eager for eager, replayed, _ in found.values()), found
    assert (found["4000"], disturbed, invalidated) == ([0, 0, 1], [0, 1], 0)
