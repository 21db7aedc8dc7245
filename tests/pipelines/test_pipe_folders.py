"""`save_pipe` and `load_pipe`, on the InstructPix2Pix pipeline with which their order was reported to go wrong."""

import shutil

import pytest
import torch

import kiln
from devkit import pipelines
from devkit.meter import assert_same, counting, warnings_in
from kiln.engine.hosts.attach import attachment_of

pytestmark = pytest.mark.interpreted


def build():
    return pipelines.build("pix2pix")


def run(pipe):
    return assert_same(pipe, build())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("graphs") / "not" / "there yet", kiln.compile_pipe(build())
    run(pipe)
    kiln.save_pipe(pipe, str(folder))
    return folder


@pytest.fixture
def no_cache(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    kiln.free_cache()


def test_saving_before_any_run_warns_and_writes_nothing(tmp_path, caplog):
    kiln.save_pipe(kiln.compile_pipe(build()), tmp_path)
    (line,) = warnings_in(caplog)
    assert "nothing to save yet" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", ["load", "load compile", "compile load"])
def test_either_order_keeps_the_graphs_and_the_options(saved, no_cache, order, caplog):
    pipe = build()
    for step in order.split():
        kiln.load_pipe(pipe, saved) if step == "load" else kiln.compile_pipe(pipe, options={"on_failure": "stop"})
    rose = run(pipe)
    assert rose["compiles"] == 0 < rose["disk_loads"]
    assert (attachment_of(pipe.unet).setup.options.on_failure == "stop") == ("compile" in order)
    assert not warnings_in(caplog)


def test_loaded_graphs_serve_a_fused_lora_and_a_swapped_unet(saved, no_cache):
    pipe, eager = kiln.load_pipe(build(), saved), build()
    for each in (pipe, eager):
        each.unet = pipelines.unet(seed=1, in_channels=8)
        each.load_lora_weights(pipelines.lora(each.unet, "unet"))
        each.fuse_lora()
    assert assert_same(pipe, eager)["compiles"] == 0


def test_a_folder_fits_a_model_that_has_gained_adapters(saved, caplog):
    pipe = build()
    pipe.load_lora_weights(pipelines.lora(pipe.unet, "unet"))
    pipe.unet.fuse_qkv_projections()
    kiln.load_pipe(pipe, saved)
    assert not warnings_in(caplog)


def test_loading_leaves_ignored_parts_alone(saved):
    for pipe in (kiln.compile_pipe(build(), ignores=["vae"]), build()):
        kiln.load_pipe(pipe, saved, ignores=() if attachment_of(pipe.unet) else ["vae"])
        assert attachment_of(pipe.unet) and not attachment_of(pipe.vae.decoder)


def test_ignores_and_overwrite_decide_what_is_written(saved, tmp_path):
    pipe, file = kiln.load_pipe(build(), saved), tmp_path / "unet.kiln.safetensors"
    file.write_bytes(b"earlier")
    kiln.save_pipe(pipe, tmp_path, ignores=["vae"], overwrite=False)
    assert {path.name for path in tmp_path.iterdir()} == {file.name, "text_encoder.kiln.safetensors"}
    assert file.read_bytes() == b"earlier"
    kiln.save_pipe(pipe, tmp_path)
    assert file.stat().st_size == (saved / file.name).stat().st_size


@pytest.mark.parametrize(
    "words", ["does not exist", "written by OneDiff", "holds none", "is a file", "damaged", "another architecture"]
)
def test_a_folder_that_cannot_be_used_says_why(saved, tmp_path, caplog, words):
    folder, pipe = tmp_path / "folder", pipelines.build("sd15")
    if words == "is a file":
        folder.touch()
    elif words != "does not exist":
        folder.mkdir()
    if words == "written by OneDiff":
        (folder / "unet").write_bytes(b"\x80\x04")
    if words == "damaged":
        (folder / "unet.kiln.safetensors").write_bytes((saved / "unet.kiln.safetensors").read_bytes()[:100])
    if words == "another architecture":
        shutil.copy(saved / "unet.kiln.safetensors", folder)
    kiln.load_pipe(pipe, folder)
    (line,) = warnings_in(caplog)
    assert words in line and str(folder) in line
    assert attachment_of(pipe.unet)
    with pytest.raises(kiln.KilnError, match=words):
        kiln.load_pipe(kiln.compile_pipe(pipe, options={"on_failure": "stop"}), folder)


@pytest.mark.interpreted(False)
def test_saving_waits_for_the_graphs_of_a_first_image_that_did_not(tmp_path, monkeypatch):
    def started(cache):
        monkeypatch.setenv("KILN_CACHE_DIR", str(cache))
        kiln.free_cache()
        options = {"when": "background", "sizes": "per-resolution"}
        return kiln.compile_pipe(build(), options=options, ignores=["unet", "vae"])

    pipe = started(tmp_path / "first")
    with counting() as rose:
        assert torch.equal(pipelines.generate(pipe), pipelines.generate(build()))
    assert rose["eager_calls"] and not rose["graph_calls"] and kiln.status()["compiling"]
    kiln.save_pipe(pipe, tmp_path / "graphs")
    assert not run(pipe)["compiles"]
    rose = run(kiln.load_pipe(started(tmp_path / "second"), tmp_path / "graphs", ignores=["unet", "vae"]))
    assert rose["disk_loads"] and not kiln.status()["compiling"]
