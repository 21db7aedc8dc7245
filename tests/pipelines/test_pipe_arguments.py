"""What the Python API accepts and refuses. Nothing here compiles."""

import copy
import os
import pickle
import types

import pytest
import torch

import kiln
from devkit import pipelines
from devkit.meter import warnings_in
from kiln.engine.hosts.attach import attachment_of
from kiln.engine.hosts.diffusers import parts
from kiln.engine.options import Options


def compiled(pipe):
    return {name for name, module in parts.find(pipe).items() if attachment_of(module)}


@pytest.fixture
def pipe():
    return pipelines.build("sd15")


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("svd", {"image_encoder", "unet"}),
        ("flux", {"text_encoder", "text_encoder_2", "transformer"}),
        ("wan", {"text_encoder", "transformer"}),
        ("sdxl_controlnet_inpaint", {"text_encoder", "text_encoder_2", "unet", "controlnet"}),
    ],
)
def test_every_part_is_covered(name, others):
    assert compiled(kiln.compile_pipe(pipelines.build(name))) == {"vae.encoder", "vae.decoder"} | others


@pytest.mark.parametrize(
    ("ignores", "left"),
    [
        (("vae",), {"unet", "text_encoder"}),
        ("vae.encoder", {"unet", "text_encoder", "vae.decoder"}),
        (["text_encoder_2", "controlnet", "image_processor", "unet"], {"text_encoder", "vae.encoder", "vae.decoder"}),
    ],
)
def test_ignores_takes_names_and_prefixes(pipe, ignores, left):
    assert compiled(kiln.compile_pipe(pipe, ignores=ignores)) == left
    kiln.compile_pipe(pipe)
    assert compiled(kiln.compile_pipe(pipe, ignores=ignores)) == left


@pytest.mark.parametrize("function", ["compile_pipe", "save_pipe", "load_pipe"])
@pytest.mark.parametrize("name", ["unet2", "va", "", None])
def test_an_unknown_name_lists_the_known_ones(pipe, function, name):
    with pytest.raises(ValueError, match=r"no part of a StableDiffusionPipeline.*vae\.decoder.*unet"):
        getattr(kiln, function)(pipe, ignores=[name])
    assert not compiled(pipe)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('{"mode": "max-optimize:max-autotune", "memory_format": "channels_last"}', {"mode": "max-autotune"}),
        ({"mode": "O3", "memory_format": torch.channels_last, "dynamic": True}, {"sizes": "any-size"}),
        ({"mode": "cudagraphs:benchmark", "options": {"triton.fuse": False}}, {"mode": "reduce-overhead"}),
        ({"when": "background", "on_failure": "stop"}, {"when": "background", "on_failure": "stop"}),
    ],
)
def test_calls_written_for_onediff_work_with_one_log_line(pipe, caplog, options, expected):
    keys = list(pipe.unet.state_dict())
    assert kiln.compile_pipe(pipe, backend="nexfort", options=options, fuse_qkv_projections=True) is pipe
    assert attachment_of(pipe.unet).setup.options == Options(**expected)
    (line,) = warnings_in(caplog)
    assert "nexfort" in line and "fuse_qkv_projections" in line and "background" not in line
    assert list(pipe.unet.state_dict()) == keys
    module = kiln.compile_module(torch.nn.Linear(2, 2), options=options)
    assert attachment_of(module).setup.options == Options(**expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("max-autotune", "not valid JSON"),
        ("[1]", "must be a dict"),
        (3, "must be a dict"),
        ({"mdoe": "default"}, "no option 'mdoe'.*mode, sizes"),
        ({"mode": "O3:fast"}, "no mode 'O3:fast'.*reduce-overhead"),
        ({"sizes": ["auto"]}, "no sizes"),
        ({"dynamic": "yes"}, "true or false"),
    ],
)
def test_bad_options_are_named_and_change_nothing(pipe, options, words):
    with pytest.raises(kiln.KilnError, match=words):
        kiln.compile_pipe(pipe, options=options)
    with pytest.raises(kiln.KilnError, match=words):
        kiln.compile_module(pipe.unet, options=options)
    assert not compiled(pipe)


ODD = [5, 1.5, object(), b"\0", [None], [[]], {1: 2}, torch.ones(2), "\0", "x" * 5000, "[" * 10**5]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        *(("compile_pipe", name) for name in ("backend", "options", "ignores")),
        *((function, name) for function in ("save_pipe", "load_pipe") for name in ("dir", "ignores")),
    ],
)
def test_an_odd_argument_is_named_and_changes_nothing(pipe, function, name):
    for value in ODD:
        with pytest.raises(kiln.KilnError, match=f"{name}|no option"):
            getattr(kiln, function)(pipe, **{name: value})
    assert not compiled(pipe)


def test_other_odd_arguments(pipe, tmp_path, caplog):
    for call, words in (
        (lambda: kiln.free_cache(disk="no"), "disk is 'no'. Set it to True or False"),
        (lambda: kiln.save_pipe(pipe, overwrite="False"), "overwrite is"),
        (lambda: kiln.save_pipe(pipe, None), "dir is None"),
        (lambda: kiln.report(5), "recent_runs is 5"),
        (lambda: kiln.compile_pipe(types.SimpleNamespace(unet=pipe.unet)), "compile_module"),
        (lambda: kiln.compile_module(pipe.unet, options={"mode": torch.ones(2)}), "no mode"),
    ):
        with pytest.raises(kiln.KilnError, match=words):
            call()
    assert "\n  one run\n" in kiln.report("one run")
    for folder in (os.fsencode(tmp_path / "é"), "~nobody-at-all/graphs", os.path.join(__file__, "graphs")):
        caplog.clear()
        assert kiln.load_pipe(pipe, folder) is pipe and "does not exist" in caplog.text


def test_wrong_things_are_turned_away(pipe, caplog):
    with pytest.raises(kiln.KilnError, match="no backend 'tensorrt'"):
        kiln.compile_pipe(pipe, backend="tensorrt")
    with pytest.raises(kiln.KilnError, match="compile_module"):
        kiln.compile_pipe(pipe.unet)
    with pytest.raises(kiln.KilnError, match="compile_pipe"):
        kiln.compile_module(pipe)
    with pytest.raises(kiln.KilnError, match="holds no models"):
        kiln.compile_pipe("a/model")
    pipe.unet.compile_repeated_blocks(backend="eager")
    assert compiled(kiln.compile_pipe(pipe, ignores=["vae"])) == {"text_encoder"}
    assert "UNet2DConditionModel: torch.compile runs this model" in caplog.text


def test_modules_keep_their_class_config_and_keys(pipe):
    def looks():
        models = (pipe.unet, pipe.vae, pipe.text_encoder)
        return type(pipe), [(model, type(model), model.config, list(model.state_dict())) for model in models]

    before = looks()
    kiln.compile_pipe(kiln.compile_pipe(pipe))
    assert looks() == before
    for twin in (copy.deepcopy(pipe.unet), pickle.loads(pickle.dumps(pipe.unet))):
        assert all(module._compiled_call_impl is None for module in twin.modules())
