"""A tensor that a block writes to takes over the graph's result only when no one could tell."""

import copy

import pytest
import torch

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, noise, seeded
from kiln.engine.runtime import handover as handover_module
from kiln.engine.runtime.handover import Handover


class AddsInPlace(Residual):
    def forward(self, x):
        x += self.layer(self.norm(x)).tanh()
        return x


@pytest.fixture
def handover():
    """It has seen one tensor come and go."""
    made = Handover(1)
    made(noise(4, 4), noise(4, 4))
    return made


def moved(handover, target):
    result = noise(4, 4, seed=9)
    handover(target, result)
    assert torch.equal(target, noise(4, 4, seed=9))
    return target.data_ptr() == result.data_ptr()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_with_no_other_user_takes_the_memory(handover, mode):
    with mode():
        assert moved(handover, noise(4, 4))


HOLDERS = {
    "view": lambda tensor: tensor[0],
    "detached": torch.Tensor.detach,
    "storage": torch.Tensor.untyped_storage,
    "DLPack": torch.utils.dlpack.to_dlpack,
    **({"NumPy": torch.Tensor.numpy, "shared": torch.Tensor.share_memory_} if DEVICE.type == "cpu" else {}),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_another_can_reach_is_copied_into(handover, holder, mode):
    with mode():
        target = noise(4, 4)
        held = HOLDERS[holder](target)
        assert not moved(handover, target)
    del held


def test_lent_memory_and_another_layout_are_copied_into(handover):
    lent = bytearray(64)
    with torch.inference_mode():
        if DEVICE.type == "cpu":
            assert not moved(handover, torch.frombuffer(lent, dtype=torch.float32).view(4, 4))
        assert not moved(handover, noise(4, 4).t())


def test_a_buffer_that_is_used_at_every_call_keeps_its_address():
    handover, buffer = Handover(1), noise(4, 4)
    assert not any(moved(handover, buffer) for _ in range(3))


def test_a_buffer_that_a_cuda_graph_has_recorded_keeps_its_address(handover, monkeypatch):
    buffer = noise(4, 4)
    with monkeypatch.context() as capture:
        capture.setattr(handover_module, "_is_capturing", lambda tensor: True)
        assert not moved(handover, buffer)
    moved(handover, noise(4, 4))
    assert not moved(handover, buffer)


def test_steady_steps_copy_nothing_and_the_callers_tensor_still_changes():
    model = seeded(Stack(AddsInPlace(), AddsInPlace()))
    twin = copy.deepcopy(model)
    kiln.compile_module(model)
    with counted() as rise:
        for step in range(6):
            x = noise(4, 64, seed=step)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                assert model(x) is x
            assert relative_error(x, twin(noise(4, 64, seed=step))) < 1e-5
    assert rise["graph_calls"] == 12
    assert [event.name for event in profile.events() if event.name == "aten::copy_"] == []
