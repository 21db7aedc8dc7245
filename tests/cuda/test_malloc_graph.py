"""The malloc graph of the newest comfy_aimdo, around LTX-2's blocks as later hosts put it there."""

import os
import threading
from contextlib import contextmanager

import pytest
import torch

from devkit.cuda_tests import in_new_process
from devkit.host import AIMDO_FOLDER
from devkit.matrix import wide
from devkit.meter import relative_error
from devkit.models import on_card
from devkit.models.checks import compiled, counting

pytestmark = pytest.mark.slow


class Scopes:
    """Gives the pinned host a graph for each model call, a scope for each block, and the pause that steps outside."""

    def __init__(self, network):
        import comfy.model_prefetch as prefetch

        self.graph, self.is_active, self.breaks = None, False, []
        self._thread = threading.get_ident()
        prefetch.pause_malloc_graph = self.pause
        prefetch.malloc_graph_begin, prefetch.malloc_graph_end = self.begin, self.end
        blocks = network.transformer_blocks
        blocks[0].register_forward_pre_hook(lambda *_: self.begin())
        for block in blocks:
            block.register_forward_pre_hook(lambda *_: self.graph.push("block"))
            block.register_forward_hook(lambda *_: self.breaks.append(self.graph.pop()))
        blocks[-1].register_forward_hook(lambda *_: self.end())

    def begin(self):
        from comfy_aimdo import malloc_graph

        if self.graph:
            self.graph.push()
        else:
            self.graph = malloc_graph.record(torch.cuda.current_stream())
        self.is_active = True

    def end(self):
        self.graph.pop()
        self.is_active = False

    @contextmanager
    def pause(self):
        if self.is_active:
            self.graph.pause()
        try:
            yield
        finally:
            if self.is_active:
                self.graph.resume()

    def sample(self, case, model):
        """The latent, the allocations that outlived their scope, and the block calls that broke from the record."""
        self.graph, self.breaks = None, []
        return case.sample(model, steps=8), self.graph.rogue_count, sum(self.breaks[2:])


def sample_in_scopes():
    from kiln.engine.hosts.comfy import scopes
    from kiln.engine.store.cache import Cache

    # An empty entry of the cache says that a graph has been verified.
    Cache.read = lambda self, name, read=Cache.read: read(self, name) or None
    with on_card.loaded("ltx2", torch.float16, share=0.5, lora=True) as case:
        expected, bound = on_card.reference(case, steps=8)
        host = Scopes(case.model.model.diffusion_model)
        assert host.sample(case, case.model)[1] == 0
        looking, seen = case.model.clone(), []
        options = looking.model_options["transformer_options"]
        options["optimized_attention_override"] = lambda attend, *a, **k: seen.append(1) or attend(*a, **k)
        for model, mode in ((case.model, "default"), (case.model, "reduce-overhead"), (looking, "default")):
            with counting() as done:
                actual, rogues, breaks = host.sample(case, compiled(model, mode=mode))
            assert done.call_outs == len(seen)
            assert done.graph_calls and not done.eager_calls and (done.verifications or mode != "default")
            assert relative_error(actual, expected) < bound and rogues == 0, (mode, rogues)

        def survivors(work):
            host.graph = None
            host.begin()
            kept = work()
            host.end()
            del kept
            return host.graph.rogue_count

        def with_a_pause_inside():
            with scopes.outside():
                with host.pause():
                    pass
                return torch.ones(8, device="cuda")

        def inside_the_hosts_pause():
            with host.pause():
                with scopes.outside():
                    pass
                return torch.ones(8, device="cuda")

        return [
            survivors(work)
            for work in (lambda: torch.ones(8, device="cuda"), with_a_pause_inside, inside_the_hosts_pause)
        ]


@pytest.mark.parametrize("backend", ["interpreter", *wide("inductor")])
def test_kilns_own_allocations_stay_outside_the_hosts_scopes(backend):
    if not AIMDO_FOLDER.exists():
        pytest.skip("needs the newest comfy_aimdo, which `python dev.py test` fetches")
    paths = os.pathsep.join([str(AIMDO_FOLDER), os.environ.get("PYTHONPATH", "")])
    assert in_new_process(sample_in_scopes, PYTHONPATH=paths, KILN_BACKEND=backend) == [1, 0, 0]
