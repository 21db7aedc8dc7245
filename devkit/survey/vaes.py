"""Recipes for the architectures that comfy.sd.VAE can load.

Its detection fixes most widths, so each network is built small and put into a VAE object in place of the loaded one.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from ..models.weights import noise
from .subject import FRAMES, Subject, flat, seed

_SIDES = ((2, 3), (3, 5), (5, 4))
# The ends of the names of buffers that a file fills.
_STATISTICS = ("mean", "std", "-of-means", "running_var")


@dataclass(frozen=True)
class Vae:
    network: Callable[[], torch.nn.Module]
    # The latent's sizes before those that vary, which are a length, two sides, or frames and two sides.
    channels: tuple[int, ...]
    dimensions: int
    after: tuple[int, ...] = ()  # and its sizes after those
    scale: int = 1  # of the latent's sides
    frames: tuple[int, ...] = FRAMES
    is_sound: bool = False
    encodes: bool = True
    options: dict[str, Any] = field(default_factory=dict)  # for decoding

    def build(self) -> Subject:
        import comfy.model_patcher
        import comfy.sd

        vae, network = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}), self.network().eval()
        seed(network, buffers=lambda name: name.endswith(_STATISTICS))
        vae.first_stage_model, vae.latent_dim, vae.crop_input = network, self.dimensions, False
        vae.patcher = comfy.model_patcher.ModelPatcher(network, vae.device, vae.device)
        # Clamping would hide errors.
        vae.process_input = vae.process_output = lambda values: values
        vae.memory_used_decode = vae.memory_used_encode = lambda shape, dtype: 1
        vae.output_channels = 2 if self.is_sound else 3
        return Subject(vae, self._round_trip)

    def _round_trip(self, vae: Any, run: int) -> torch.Tensor:
        height, width = (self.scale * side for side in _SIDES[run])
        sizes = {1: [height * width], 2: [height, width], 3: [self.frames[run], height, width]}[self.dimensions]
        # Some draw noise.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(run)
            decoded = vae.decode(noise("latent", [1, *self.channels, *sizes, *self.after], run), self.options)
            if not self.encodes:
                return flat(decoded)
            pixels = noise("pixels", decoded.shape[self.dimensions == 3 :], run).tanh()
            return flat(decoded, vae.encode(pixels))


def _network(name: str, **config: Any) -> Callable[[], torch.nn.Module]:
    module, _, kind = f"comfy.{name}".rpartition(".")
    return lambda: getattr(importlib.import_module(module), kind)(**config)


def _engine(encoder: str, decoder: str, config: dict[str, Any], **more: Any) -> Callable[[], torch.nn.Module]:
    return _network(
        "ldm.models.autoencoder.AutoencodingEngine",
        regularizer_config={"target": "comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer"},
        encoder_config={"target": f"comfy.ldm.{encoder}", "params": config},
        decoder_config={"target": f"comfy.ldm.{decoder}", "params": config | more},
    )


def _mochi() -> torch.nn.Module:
    from comfy.ldm.genmo.vae import model

    with torch.device("meta"):
        vae = model.VideoVAE()
    both = dict(
        base_channels=32, channel_multipliers=[1, 2], num_res_blocks=[2] * 3, latent_dim=12, padding_mode="replicate"
    )
    vae.encoder = model.Encoder(
        in_channels=15, temporal_reductions=[2], spatial_reductions=[2], prune_bottlenecks=[False] * 3,
        has_attentions=[False, True, True], input_is_conv_1x1=True, **both,
    )  # fmt: skip
    vae.decoder = model.Decoder(
        out_channels=3, temporal_expansions=[2], spatial_expansions=[2], has_attention=[False] * 3, output_norm=False,
        **both,
    )  # fmt: skip
    return vae  # type: ignore[no-any-return]


def _h3() -> torch.nn.Module:
    from comfy.ldm.minimax import vae

    with mock.patch.object(vae, "ViT3DDecoder", functools.partial(vae.ViT3DDecoder, num_layers=2, heads=2)):
        return vae.MiniMaxH3VideoVAE(ch=32, ch_mult=(1, 1, 1, 1, 2, 2), num_res_blocks=1)  # type: ignore[no-any-return]


_KL = dict(
    double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=32, ch_mult=[1, 2], num_res_blocks=2,
    attn_resolutions=[],
)  # fmt: skip
_AUTOENCODER = "ldm.models.autoencoder.AutoencoderKL"
_HUNYUAN = dict(
    block_out_channels=[32, 64, 64], in_channels=3, out_channels=3, num_res_blocks=2, z_channels=8, ffactor_spatial=4
)
_REFINER = "hunyuan_video.vae_refiner.Encoder", "hunyuan_video.vae_refiner.Decoder"
_WAN = dict(dim=8, num_res_blocks=1, temperal_downsample=[False, True, True])
_RESIDUAL = ["res_x", {"num_layers": 2}]
_LTX = dict(
    dims=3, latent_channels=128, norm_layer="pixel_norm", patch_size=4, latent_log_var="uniform",
    encoder_base_channels=16, decoder_base_channels=16, timestep_conditioning=True,
    encoder_blocks=[_RESIDUAL, ["compress_all_res", {"multiplier": 2}], _RESIDUAL],
    decoder_blocks=[_RESIDUAL, ["compress_all", {"residual": True, "multiplier": 2}], _RESIDUAL],
)  # fmt: skip
_COSMOS = dict(
    z_channels=16, latent_channels=16, z_factor=1, resolution=1024, in_channels=3, out_channels=3, channels=16,
    channels_mult=[2, 4, 4], num_res_blocks=2, attn_resolutions=[32], dropout=0.0, patch_size=4, num_groups=1,
    temporal_compression=8, spacial_compression=8,
)  # fmt: skip
_DCAE = dict(
    encoder_block_out_channels=(32, 32, 64, 64), decoder_block_out_channels=(32, 32, 64, 64),
    encoder_layers_per_block=(2,) * 4, decoder_layers_per_block=(2,) * 4,
)  # fmt: skip
_VOCODER = dict(depths=[2] * 4, dims=[16, 16, 32, 32], num_mels=32, upsample_initial_channel=128)
_MELS = _KL | dict(
    z_channels=8, in_channels=2, out_ch=2, ch_mult=[1, 1, 2], mel_bins=64, norm_type="pixel", causality_axis="height",
    mid_block_add_attention=False,
)  # fmt: skip
_LTX_AUDIO = {"audio_vae": {"model": {"params": {"ddconfig": _MELS}}}, "vocoder": {"upsample_initial_channel": 128}}

VAES = {
    "kl": Vae(_network(_AUTOENCODER, ddconfig=_KL, embed_dim=4), (4,), 2, scale=2),
    "flux2": Vae(_network(_AUTOENCODER, ddconfig=_KL | {"batch_norm_latent": True}, embed_dim=4), (16,), 2),
    "svd": Vae(
        _engine(
            "modules.diffusionmodules.model.Encoder",
            "modules.temporal_ae.VideoDecoder",
            _KL,
            video_kernel_size=[3, 1, 1],
            alpha=0.0,
        ),
        (4,),
        2,
    ),
    "taesd": Vae(_network("taesd.taesd.TAESD"), (4,), 2),
    "taehv": Vae(_network("taesd.taehv.TAEHV", latent_channels=16), (16,), 3),
    "cascade_a": Vae(_network("ldm.cascade.stage_a.StageA", bottleneck_blocks=2, c_hidden=32), (4,), 2),
    "cascade_c": Vae(_network("ldm.cascade.stage_c_coder.StageC_coder"), (16,), 2, scale=2),
    "mage": Vae(_network("ldm.mage_flow.vae.MageVAE"), (128,), 2),
    "hunyuan_image": Vae(_engine("hunyuan_video.vae.Encoder", "hunyuan_video.vae.Decoder", _HUNYUAN), (8,), 2),
    "hunyuan_refiner": Vae(
        _engine(*_REFINER, _HUNYUAN | dict(ffactor_temporal=4, refiner_vae=False)), (8,), 3, frames=(1, 1, 1)
    ),
    "hunyuan_video15": Vae(_engine(*_REFINER, _HUNYUAN | dict(ffactor_temporal=4)), (8,), 3),
    "hunyuan_video": Vae(
        _network(_AUTOENCODER, ddconfig=_KL | dict(conv3d=True, time_compress=4, ch_mult=[1, 1, 2]), embed_dim=4),
        (4,),
        3,
    ),
    "mochi": Vae(_mochi, (12,), 3),
    "ltx": Vae(
        _network("ldm.lightricks.vae.causal_video_autoencoder.VideoVAE", config=_LTX), (128,), 3, frames=(5, 9, 13)
    ),
    "cogvideo": Vae(
        _network("ldm.cogvideo.vae.AutoencoderKLCogVideoX", block_out_channels=(32,) * 4, layers_per_block=1),
        (16,),
        3,
        frames=(3, 5, 7),
    ),
    "cosmos": Vae(_network("ldm.cosmos.vae.CausalContinuousVideoTokenizer", **_COSMOS), (16,), 3),
    "wan": Vae(_network("ldm.wan.vae.WanVAE", z_dim=16, **_WAN), (16,), 3),
    "wan22": Vae(_network("ldm.wan.vae2_2.WanVAE", z_dim=48, dec_dim=32, **_WAN), (48,), 3),
    "seedvr2": Vae(_network("ldm.seedvr.vae.VideoAutoencoderKLWrapper"), (16,), 3),
    "h3": Vae(_h3, (24,), 3, frames=(2, 7, 12)),
    "stable_audio": Vae(
        _network("ldm.audio.autoencoder.AudioOobleckVAE", channels=8, c_mults=[1, 2], strides=[2, 4]),
        (64,),
        1,
        is_sound=True,
    ),
    "stable_audio3": Vae(
        _network(
            "ldm.audio.vae_sa3.SA3AudioVAE",
            channels=32,
            transformer_depths=2,
            sinusoidal_blocks=1,
            sliding_window=[1, 1],
        ),
        (256,),
        1,
        is_sound=True,
    ),
    "h3_audio": Vae(
        _network("ldm.minimax.audio_vae.MiniMaxH3AudioVAE", encoder_dim=4, latent_dim=128, decoder_dim=128),
        (32, 2),
        1,
        is_sound=True,
    ),
    "ltx_audio": Vae(
        _network("ldm.lightricks.vae.audio_vae.AudioVAE", metadata={"config": _LTX_AUDIO}),
        (8,),
        1,
        after=(16,),
        is_sound=True,
        encodes=False,
    ),
    "ace": Vae(
        _network("ldm.ace.vae.music_dcae_pipeline.MusicDCAE", dcae_config=_DCAE, vocoder_config=_VOCODER),
        (8, 16),
        1,
        is_sound=True,
        encodes=False,
    ),
    "mmaudio": Vae(
        _network("ldm.mmaudio.vae.autoencoder.AudioAutoencoder", mode="16k"), (20,), 1, is_sound=True, encodes=False
    ),
    "hunyuan3d": Vae(
        _network("ldm.hunyuan3d.vae.ShapeVAE", width=64, heads=2, num_decoder_layers=2, num_encoder_layers=2),
        (64,),
        1,
        encodes=False,
        options={"octree_resolution": 8, "num_chunks": 300, "enable_pbar": False},
    ),
}

WITHOUT_RECIPE = {
    "triposplat": "its node calls the network directly, so Compile VAE does not reach it",
    "pixel_space": "it has no arithmetic",
}
