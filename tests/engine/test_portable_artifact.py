"""The artifact that GPUs use is torch's own, so its building and loading can be checked on any device."""

import gc
import sys
import weakref

import pytest
import torch

from devkit.meter import relative_error
from devkit.toys import Residual, noise, seeded
from kiln.engine.capture.trace import trace, trace_generic
from kiln.engine.compiler import inductor
from kiln.engine.host import Host
from kiln.engine.runtime import call


class InPlace(Residual):
    def forward(self, x):
        x += self.layer(self.norm(x))
        return x


@pytest.mark.slow
@torch.no_grad()
def test_a_generic_graph_loads_from_bytes_and_leaves_no_module_behind(tmp_path, monkeypatch):
    from torch._inductor.codecache import PyCodeCache

    block = seeded(InPlace())
    args = (noise(2, 6, 64),)
    generic = trace_generic(Host(), block, args, {}, trace(Host(), block, args, {}).program)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "worker"))
    code, guards = inductor.build_portable(generic, autotune=False)
    artifact = inductor.Artifact("torch", code, tuple(generic), guards)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "server"))
    modules = list(PyCodeCache.modules)
    kernel = inductor.load(artifact)
    assert PyCodeCache.modules == modules
    assert not [name for name, module in sys.modules.items() if _is_wrapper_in(module, tmp_path / "server")]

    x = noise(3, 11, 64)
    expected, exact = block(x.clone()), trace(Host(), block, (x,), {})
    values = exact.match(block, (x,), {})
    with torch.inference_mode():
        outputs = call.compute(Host(), exact, values, kernel, artifact.sizes_for(exact.program))
    assert torch.equal(x, noise(3, 11, 64)), "the graph itself is pure"
    assert relative_error(call.deliver(exact, values, outputs), expected) < 1e-5

    wrappers = [weakref.ref(item) for item in gc.get_objects() if _is_wrapper_in(item, tmp_path / "server")]
    del kernel
    gc.collect()
    assert wrappers
    assert not any(wrapper() for wrapper in wrappers)


def _is_wrapper_in(module, folder):
    if type(module) is not type(sys):
        return False
    return "call" in vars(module) and str(vars(module).get("__file__")).startswith(str(folder))
