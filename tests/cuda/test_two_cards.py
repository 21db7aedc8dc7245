"""Two cards in one process, and a card for each rank. On the mock, each test starts a process that has two."""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import kiln
from devkit import card, ranks, releases
from devkit.cuda_tests import in_new_process
from devkit.matrix import wide
from devkit.meter import TOLERANCE, entries, relative_error
from devkit.models import controlnet_file, on_card
from devkit.models.checks import assert_matches, compiled
from devkit.models.encoders import load_text_encoder, load_vae, vae_file
from devkit.paths import ROOT
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.backends.cuda import moving
from kiln.engine.hosts.comfy import split_runs
from kiln.engine.report.gain import Gain
from kiln.engine.runtime import execution
from kiln.engine.runtime.engine import DEFAULT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("two_cards")]

FIRST, SECOND = CARDS = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def two_cards(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    if card.is_mock():
        monkeypatch.setenv("KILN_CARD_SM", "89,89")
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def equal_cards(two_cards):
    if not card.is_mock() and len(set(map(torch.cuda.get_device_capability, CARDS))) > 1:
        pytest.skip("needs two GPUs of one generation")


@contextlib.contextmanager
def in_step():
    """Inside, a graph's launch goes on only when another thread has got to one too. Gives the cards of each."""
    barrier, own, met = threading.Barrier(2, timeout=120), execution.Compiled.__call__, []

    def launch(self, inputs, call):
        barrier.wait()
        met.append(inputs[0].device.index)
        return own(self, inputs, call)

    with mock.patch.object(execution.Compiled, "__call__", launch), mock.patch.dict(os.environ, KILN_AUDIT="off"):
        yield met


def races():
    return importlib.import_module("devkit.card.control").counters()["races"] if card.is_mock() else 0


class Making(Residual):
    def forward(self, x):
        # The generated code hands the device to one of torch's own operators.
        return super().forward(x) * torch.hann_window(64, device=x.device) + torch.arange(64, device=x.device)


class Pipeline:
    def __init__(self, device, block=Making, **options):
        self.device, self.unet = device, seeded(Stack(block(), block())).to(device)
        self.eager = seeded(Stack(block(), block())).to(device)
        kiln.compile_pipe(self, ignores=("eager",), options={"on_failure": "stop", **options})

    @torch.no_grad()
    def check(self, rows=8):
        actual = self.unet(x := noise(rows, 64).to(self.device))
        assert actual.device == self.device and relative_error(actual, self.eager(x)) < TOLERANCE


def side_by_side(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [each.result() for each in [threads.submit(call) for call in calls]]


def refuses_to_mix_cards():
    from devkit.card import control

    x, y = (torch.ones(64, device=each) for each in CARDS)
    with pytest.raises(RuntimeError, match="same device"):
        x + y
    with torch.cuda.device(FIRST):
        assert control.copy(y.data_ptr(), y.data_ptr(), 4, 0, None) and control.take_error()
    graph = next(entry.graph for entry in entries() if entry.trace.device == FIRST and not entry.graph.is_generic)
    kinds = next(entry.trace.program.inputs for entry in entries() if entry.graph is graph)
    with pytest.raises(RuntimeError, match="kernel failed|CUDA driver error"):
        graph.kernel([torch.zeros(kind[0], device=SECOND) for kind in kinds])
    free = [torch.cuda.mem_get_info(each)[0] for each in CARDS]
    kept = torch.empty(2**28, dtype=torch.uint8, device=SECOND)
    assert [was - torch.cuda.mem_get_info(each)[0] for was, each in zip(free, CARDS, strict=True)] == [0, kept.nbytes]


def share_graphs(folder):
    first, second = Pipeline(FIRST), Pipeline(SECOND)
    with counted() as rose:
        # The second card builds the exact graph, and the first the generic one.
        for pipe, rows in ((second, 8), (first, 8), (first, 24), (second, 40)):
            pipe.check(rows)
    assert (rose["compiles"], rose["verifications"], rose["graph_calls"], rose["eager_calls"]) == (2, 4, 8, 0), rose

    code = {"wrapper": "", "constants": pickle.dumps([torch.ones(2, device=SECOND)]), moving.BUILT_ON: 1}
    assert pickle.loads(moving.moved_code(code, FIRST)["constants"])[0].device == FIRST

    with in_step() as met:
        side_by_side(first.check, second.check)
    assert sorted(met) == [0, 0, 1, 1]

    replayed = [Pipeline(each, mode="reduce-overhead") for each in CARDS]
    for _ in range(5):
        side_by_side(*(each.check for each in replayed))
    assert {"cuda:0 graphs", "cuda:1 graphs"} <= kiln.status()["pool"]["devices"].keys()
    if card.is_mock():
        refuses_to_mix_cards()

    kiln.save_pipe(second, folder)
    for each in CARDS:
        kiln.free_cache(disk=True)
        pipe = kiln.load_pipe(Pipeline(each, when="never"), folder)
        with counted() as rose:
            pipe.check(), pipe.check(56)
        assert (rose["disk_loads"], rose["graph_calls"], rose["eager_calls"]) == (2, 4, 0), rose
    assert not races()


@pytest.mark.usefixtures("equal_cards")
def test_equal_cards_share_compiles_and_files_and_compute_at_the_same_time(tmp_path):
    in_new_process(share_graphs, tmp_path / "graphs")


def two_kinds(folder):
    pipes = [Pipeline(each) for each in CARDS]
    with counted() as rose:
        side_by_side(*(each.check for each in pipes))
    assert (rose["compiles"], rose["graph_calls"], rose["eager_calls"]) == (2, 4, 0), rose
    kiln.save_pipe(pipes[1], folder)
    kiln.free_cache(disk=True)
    with counted() as rose:
        kiln.load_pipe(Pipeline(SECOND, when="never"), folder).check()
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0), rose
    stored = (each for entry in entries() for each in pickle.loads(entry.graph.payload)[1]["kernels"].values())
    return sorted({binary[49 if binary[8] >= 8 else 48] for fields in stored for binary in fields[3]})


@pytest.mark.wide
@pytest.mark.mock_card
def test_cards_of_two_kinds_each_get_their_own_graphs(tmp_path):
    assert in_new_process(two_kinds, tmp_path / "graphs", KILN_CARD_SM="89,86") == [86]


def compile_on_own_card():
    with counted() as rose:
        Pipeline(ranks.device()).check()
    assert (rose["graph_calls"], rose["eager_calls"]) == (2, 0)
    return rose["compiles"], [torch._C._cuda_hasPrimaryContext(each.index) for each in CARDS]


@pytest.mark.wide
@pytest.mark.usefixtures("equal_cards")
def test_two_ranks_compile_once_and_each_touches_only_its_own_card():
    compiles, contexts = zip(*ranks.on_ranks(2, compile_on_own_card), strict=True)
    assert sorted(compiles) == [0, 1] and contexts == ([True, False], [False, True])


# Torch comes first, so that the mock card is today's under both releases.
_SAVE_OR_LOAD = """
import importlib.util, json, os, sys, torch
spec = importlib.util.spec_from_file_location("kiln", os.path.abspath("__init__.py"))
spec.loader.exec_module(kiln := sys.modules.setdefault("kiln", importlib.util.module_from_spec(spec)))

class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() + torch.arange(8, device=x.device)

class Pipeline:
    unet = None

action, folder = sys.argv[1:]
pipe = Pipeline()
pipe.unet = Block(8, 8).to("cuda:1")
kiln.compile_pipe(pipe, options={"on_failure": "stop"})
if action == "load":
    kiln.load_pipe(pipe, folder)
with torch.no_grad():
    for rows in (4, 24, 28):
        x = torch.randn(rows, 8).to("cuda:1")
        torch.testing.assert_close(pipe.unet(x), pipe.unet.forward(x))
kiln.save_pipe(pipe, folder)
print(json.dumps(kiln.status()["counters"]))
"""


@pytest.mark.wide
def test_a_file_that_the_last_release_saved_on_the_second_card_serves_it(tmp_path):
    release = releases.unpack("bb7f03c", tmp_path)
    counts = [
        releases.run(root, _SAVE_OR_LOAD, action, tmp_path / "graphs", KILN_CACHE_DIR=tmp_path / action)
        for root, action in ((release, "save"), (ROOT, "load"))
    ]
    assert [(each["compiles"], each["disk_loads"], each["graph_calls"]) for each in counts] == [(2, 0, 3), (0, 2, 3)]


def mapped_to_both(folder):
    model, given = ranks.transformer("flux")
    expected = model(**given)[0]
    model.save_pretrained(folder)
    places = {name: 0 for name, _ in model.named_children() if not name.endswith("blocks")}
    places |= {"transformer_blocks.0": 0, "transformer_blocks.1": 1, "single_transformer_blocks": 1}
    model = kiln.compile_module(type(model).from_pretrained(folder, device_map=places), options={"on_failure": "stop"})
    for _ in range(4):
        with counted() as rose:
            assert relative_error(model(**given)[0], expected) < TOLERANCE
        assert (rose["eager_calls"], rose["call_outs"]) == (0, 0), kiln.report()
    served = Counter()
    for entry in (entry for entry in entries() if entry.block.endswith("TransformerBlock")):
        served[entry.trace.program.inputs[entry.trace.program.weights[0]][3].index] += entry.calls
    assert served == {0: 4, 1: 12} and not races(), served


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["interpreter", "inductor"])
def test_a_device_map_spreads_one_model_over_both(backend, tmp_path):
    pytest.importorskip("accelerate")
    in_new_process(mapped_to_both, tmp_path / "model", KILN_BACKEND=backend)


def on_second_card(kind, part):
    from comfy_extras import nodes_multigpu as nodes

    return getattr(nodes, f"Select{kind}DeviceNode").execute(part, "gpu:1").result[0]


def split(model):
    from comfy_extras import nodes_multigpu as nodes

    return nodes.MultiGPUCFGSplitNode.execute(model, 2).result[0]


def cards_of(root):
    return {backend.device for backend in DEFAULT.state_of(root).used.values()}


@contextlib.contextmanager
def switched_on():
    from kiln.engine.hosts.comfy import auto, switch

    (setting := switch.Switch()).change({"on": True, "when": "now", "sizes": "per-resolution"})
    auto.watch(setting, dict)
    yield
    auto.unwatch()


def assert_summed_up(done):
    text, calls = DEFAULT.stats.runs[-1], done.graph_calls
    assert f"raphs ran {calls} of {calls} block calls" in text, text
    assert f"for 2 cards: {calls // 2} on cuda:0, {calls // 2} on cuda:1" in text, text


def split_guidance(family, share, mode):
    with on_card.loaded(family, torch.float32, share=share, lora=True) as case, torch.inference_mode():
        sample, fast = functools.partial(case.sample, cfg=2.0, size=32), functools.partial(compiled, mode=mode)
        expected = sample()
        for model in (fast(split(case.model)), split(fast(case.model))):
            assert_matches(functools.partial(sample, model), expected)
            with in_step() if mode == "default" else contextlib.nullcontext() as met:
                done = assert_matches(functools.partial(sample, model), expected)
            assert met is None or met.count(0) == met.count(1) == done.graph_calls / 2
            assert_summed_up(done)
        with switched_on(), torch.no_grad():
            assert_summed_up(assert_matches(functools.partial(sample, split(case.model)), expected))
        moved = on_second_card("Model", fast(case.model))
        assert_matches(lambda: sample(moved), expected)
        assert cards_of(moved.model.diffusion_model) == {SECOND}
        assert not on_card.leftovers(case.model) and not races()


@pytest.mark.parametrize(
    ("family", "share", "mode", "backend"),
    [
        ("flux", 1, "default", "interpreter"),
        # The host prefetches this model's blocks, on both cards at once.
        *wide(("ltx2", 0, "default", "interpreter"), ("flux", 1, "reduce-overhead", "inductor")),
    ],
)
def test_comfyui_splits_guidance_with_the_compile_node_before_or_after(family, share, mode, backend):
    in_new_process(split_guidance, family, share, mode, KILN_BACKEND=backend)


def encode_and_decode():
    with on_card.dynamic_vram(), torch.inference_mode():
        import comfy.sd

        from kiln.engine.hosts.comfy import marks

        latent = noise(1, 4, 4, 4).cpu()
        vae, clip = load_vae(), load_text_encoder("clip_l")
        vae.patcher.cached_patcher_init = comfy.sd.load_vae_patcher, (str(vae_file()),)
        uses = {"VAE": lambda vae: vae.decode(latent), "CLIP": lambda clip: clip.encode_from_tokens(clip.tokenize("a"))}
        for (kind, use), part in zip(uses.items(), (vae, clip), strict=True):
            expected = use(part)
            for fast in (compiled(on_second_card(kind, part)), on_second_card(kind, compiled(part))):
                assert_matches(functools.partial(use, fast), expected, tolerance=1e-2)
                assert cards_of(marks.root_of(fast)) == {SECOND}, kind
    assert not races()


@pytest.mark.wide
def test_a_text_encoder_and_a_vae_run_in_graphs_on_the_second_card():
    in_new_process(encode_and_decode, KILN_BACKEND="interpreter")


def with_a_control_net():
    """Without dynamic VRAM, under which the host itself cannot copy a ControlNet that has run."""
    with on_card.loaded("sd15", torch.float32, dynamic=False) as case, torch.inference_mode():
        import comfy.controlnet

        plain = comfy.controlnet.load_controlnet(str(controlnet_file()), model_options={"dtype": torch.float32})

        def sample(model, net):
            control = {"control": net.copy().set_cond_hint(noise(1, 3, 64, 64).cpu())}
            positive, negative = ([[text, more | control]] for seed in (0, 1) for text, more in case.conditioning(seed))
            return case.sample(model, cfg=2.0, positive=positive, negative=negative)

        expected, both, fast = sample(case.model, plain), split(case.model), compiled(plain)
        assert_matches(lambda: sample(both, fast), expected)
        assert {entry.trace.device for entry in entries()} == set(CARDS)


@pytest.mark.wide
def test_a_control_net_runs_in_graphs_on_both():
    in_new_process(with_a_control_net, KILN_BACKEND="interpreter")


def test_a_split_step_gains_what_its_slowest_card_does():
    def gain(seconds, saved):
        return Gain("Flux", "64x64", "faster", 2, 9.0, (seconds + saved) / seconds, seconds, saved)

    whole = split_runs._together([gain(2, 4), gain(4, 1)], 9.0)
    assert (whole.seconds, whole.saved_seconds, whole.speedup) == (4, 2, 1.5)
    assert split_runs._together([gain(2, 4), Gain("Flux", "64x64", "measuring", 2)], 9.0).state == "measuring"


def overlapping(enter, look):
    """What one thread sees before, inside and after its turn, while another's begins before and ends in the middle."""
    first, seen = contextlib.ExitStack(), []
    with ThreadPoolExecutor(1) as other:
        other.submit(first.enter_context, enter()).result()
        seen.append(look())
        with enter():
            other.submit(first.close).result()
            seen.append(look())
    return [*seen, look()]


def test_one_cards_thread_neither_takes_anothers_streams_nor_ends_its_pause(monkeypatch):
    on_card.start_host()
    import comfy.model_management as management

    from kiln.engine.hosts.comfy import overlap, scopes

    own = management.get_offload_stream
    streams = [own(FIRST) for _ in range(management.NUM_STREAMS)]
    is_hosts = overlapping(overlap.on_spare_stream.entered, lambda: management.get_offload_stream(FIRST) in streams)
    assert is_hosts == [True, False, True] and management.get_offload_stream is own
    monkeypatch.setattr(scopes, "_pause", lambda: contextlib.nullcontext)
    assert overlapping(scopes.outside, gc.isenabled) == [False, False, True]


def test_a_failure_on_one_card_leaves_what_the_host_has_prefetched_to_the_other(monkeypatch):
    on_card.start_host()
    from kiln.engine.hosts.comfy import transfers

    failed, *prefetched = layers = [torch.nn.Identity() for _ in range(3)]
    for layer, index in zip(layers, (0, 0, 1), strict=True):
        layer._v, layer._prefetch = (mock.Mock(device=index),), {"signature": None}
    monkeypatch.setattr("comfy.model_prefetch.PREFETCH_QUEUES", [[(None, (None, [each]))] for each in prefetched])
    transfers.abandon([failed])
    assert [hasattr(layer, "_prefetch") for layer in layers] == [False, False, True]
