"""Kiln beside other packs' compile nodes, and after them, since they leave changes behind until a restart."""

import functools

import pytest
import torch

import kiln
from devkit.models import load_case
from devkit.models.checks import assert_matches, compiled, counting

pytestmark = pytest.mark.interpreted


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    ("decorator", "changes_nothing"), [(torch.compiler.disable, True), (passing_on, False), (functools.partial, False)]
)
def test_graphs_run_after_a_pack_has_wrapped_the_hosts_cast(host, monkeypatch, decorator, changes_nothing):
    import comfy.model_management as management
    import comfy.ops

    from kiln.engine.hosts.comfy import in_place
    from kiln.engine.hosts.comfy.host import HOST

    case = load_case("flux", dtype=torch.float16)
    expected, untraceable = case.sample(steps=1), HOST.untraceable()
    for name in ("cast_bias_weight", "uncast_bias_weight", "cast_modules_with_vbar"):
        monkeypatch.setattr(comfy.ops, name, decorator(getattr(comfy.ops, name)))
    monkeypatch.setattr(management, "get_free_memory", functools.partial(management.get_free_memory))
    assert HOST.untraceable() == untraceable
    kiln.free_cache()
    assert_matches(lambda: case.sample(compiled(case.model), steps=1), expected)
    assert in_place.has_hosts_cast() == changes_nothing


def test_kiln_steps_aside_for_a_later_node_that_swaps_compiled_blocks_in(host, caplog):
    from comfy.patcher_extension import WrappersMP

    case = load_case("flux")
    caplog.set_level("INFO", "kiln")
    blocks = case.model.model.diffusion_model.single_blocks
    own, theirs = blocks[0], torch.compile(blocks[0], backend="eager")

    def _packs_torch_compile_wrapper(executor, *args, **kwargs):
        blocks[0] = theirs
        try:
            return executor(*args, **kwargs)
        finally:
            blocks[0] = own

    expected, model = case.sample(steps=1), compiled(case.model)
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "torch.compile", _packs_torch_compile_wrapper)
    with counting() as done, torch.compiler.set_stance("force_eager"):
        assert torch.equal(case.sample(model, steps=1), expected)
    assert not done.graph_calls and "torch.compile runs this model" in caplog.text
