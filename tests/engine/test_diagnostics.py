"""KILN_DUMP, and the reasons for fallbacks."""

import re

import pytest
import torch

import kiln
from devkit.paths import ROOT
from devkit.toys import Residual, Stack, counted, noise, seeded
from kiln.engine.errors import Code
from kiln.engine.report.reasons import Reason, pack_of

pytestmark = pytest.mark.interpreted


class Scaled(Residual):
    gain = 2.0

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.fixture
def dumped(tmp_path, monkeypatch):
    kiln.free_cache()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KILN_DUMP", str(tmp_path / "a dump é"))
    yield lambda pattern: [file.read_text(encoding="utf-8") for file in (tmp_path / "a dump é").glob(pattern)]
    kiln.free_cache()


def test_a_dump_has_each_program_its_guard_and_why_it_was_traced(dumped):
    module = kiln.compile_module(seeded(Scaled()))
    with counted() as rose:
        module(noise(4, 64))
        module.gain = 3.0
        module(noise(4, 64))
    assert rose["graph_calls"] == 2
    # A float that multiplies is an input, so both traces give one program.
    (text,) = dumped("*-trace.txt")
    _, first, second = text.split("# Scaled at")
    assert "the first call" in first and "aten.layer_norm.default(in0, [64]" in first and "block.gain: 2.0" in first
    assert "block.gain was 2.0, and is 3.0" in second


@pytest.mark.slow
@pytest.mark.interpreted(False)
def test_a_dump_has_the_program_before_and_after_each_pass(dumped):
    class Attends(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x.sin(), x, x).transpose(1, 2).reshape(2, 5, 24)

    with counted() as rose:
        kiln.compile_module(Attends())(noise(2, 3, 5, 8))
    texts = [text.split("# After") for text in dumped("*-pass-*.txt")]
    assert rose["graph_calls"] == 1 and dumped("*-MergedHeads.txt")
    assert any(before.removeprefix("# Before").strip() != after.strip() for before, after in texts)


def test_a_dump_that_cannot_be_written_costs_a_warning(dumped, tmp_path, caplog):
    (tmp_path / "a dump é").touch()
    with counted() as rose:
        kiln.compile_module(seeded(Scaled()))(noise(4, 64))
    assert rose["graph_calls"] == 1 and "Set KILN_DUMP to a writable folder" in caplog.text


@pytest.mark.parametrize("way", ["hook", "forward"])
def test_a_fallback_has_a_code_a_pack_and_a_remedy(way, dumped):
    model = seeded(Stack(Residual(), Residual()))
    pack = {"__name__": "/ComfyUI/custom_nodes/Some_x_Pack.nodes", "calls": []}
    if way == "hook":
        model.blocks[1].norm.register_forward_hook(eval("lambda m, *_: calls.append(m.weight.mul_(2))", pack))
    else:
        model.blocks[1].forward = eval("lambda x: calls.append(x) or x", pack)
    with counted() as rose:
        kiln.compile_module(model)(noise(4, 64))
    row = [row for row in kiln.status()["fallbacks"] if row["block"] == "blocks.1"][-1]
    assert rose["graph_calls"] and rose["eager_calls"] and len(pack["calls"]) == 1
    assert row["code"] == ("foreign_code" if way == "hook" else "untraceable") and "0x" not in row["reason"]
    assert row["pack"] == "Some.Pack" and f"It comes from Some.Pack. {row['remedy']}" in kiln.report()


def test_the_hosts_own_code_is_no_pack():
    assert [pack_of(each) for each in (torch.sin, Residual().layer.forward, "/ComfyUI/comfy_extras/nodes_x")] == [
        None
    ] * 3


@pytest.mark.parametrize("code", Code)
def test_a_remedy_follows_the_code_and_the_host_and_never_the_words(code):
    for host in ("ComfyUI", "diffusers"):
        assert Reason(code, "memory ran out").remedy(host) == Reason(code, "it calls foreign code").remedy(host)
    assert not re.search("node|loader|flag", Reason(code, "").remedy("diffusers"))
    sources = (path for path in (ROOT / "engine").rglob("*.py") if path.name != "reasons.py")
    assert code is Code.CHANGING or any(f"Code.{code.name}" in path.read_text(encoding="utf-8") for path in sources)


def test_a_dump_changes_no_run(dumped, caplog):
    class PartlyPrecise(Residual):
        def forward(self, x, other):
            with torch.autocast(x.device.type, enabled=False):
                return torch.lerp(x, self.layer(x), 0.5) + other.to_dense()

    module, x = seeded(PartlyPrecise()), noise(4, 64)
    expected = module(x, x)
    with counted() as rose, torch.autocast(x.device.type, torch.bfloat16):
        for other in (x.clone(), x.to_sparse_csr()):
            torch.testing.assert_close(kiln.compile_module(module)(x, other), expected)
    assert rose["graph_calls"] and "dump" not in caplog.text
    assert "aten.lerp" in "".join(dumped("*-trace.txt")) and "is a torch.sparse_csr tensor" in dumped("refused.txt")[0]
