"""Stable Video Diffusion behind Gradio, which runs requests on several threads at once.

pip install ".[diffusers]" transformers accelerate gradio imageio imageio-ffmpeg
python docs/examples/svd_gradio.py
"""

import argparse
import tempfile

import gradio as gr
import torch
from diffusers import StableVideoDiffusionPipeline
from diffusers.utils import export_to_video
from PIL import Image, ImageOps

import kiln

parser = argparse.ArgumentParser(description="Turns a picture into a short video.")
parser.add_argument("--model", default="stabilityai/stable-video-diffusion-img2vid-xt", help="a name or a folder")
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--height", type=int, default=576)
parser.add_argument("--frames", type=int, default=25)
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--port", type=int, default=7860)
args = parser.parse_args()

# Not fp16: the pipeline would then convert the shared VAE back and forth, under the feet of the other request.
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
shared = StableVideoDiffusionPipeline.from_pretrained(args.model, torch_dtype=dtype).to(device)
kiln.compile_pipe(shared, options={"mode": "reduce-overhead"})
videos = tempfile.TemporaryDirectory()


def animate(image: Image.Image | None, seed: int) -> tuple[str, str]:
    if image is None:
        raise gr.Error("Choose a picture first.")
    # A scheduler counts steps, so each request needs its own. The compiled models are shared.
    scheduler = type(shared.scheduler).from_config(shared.scheduler.config)
    pipe = StableVideoDiffusionPipeline(**shared.components | {"scheduler": scheduler})
    frames = pipe(
        ImageOps.fit(image.convert("RGB"), (args.width, args.height)),
        width=args.width,
        height=args.height,
        num_frames=args.frames,
        num_inference_steps=args.steps,
        decode_chunk_size=4,
        generator=torch.Generator().manual_seed(seed or 0),
    ).frames[0]
    return export_to_video(frames, f"{tempfile.mkdtemp(dir=videos.name)}/video.mp4", fps=7), kiln.report()


gr.Interface(
    animate,
    inputs=[gr.Image(type="pil", label="Picture"), gr.Number(0, precision=0, label="Seed")],
    outputs=[gr.Video(label="Video"), gr.Textbox(label="Kiln")],
    api_name="animate",
    concurrency_limit=2,
    flagging_mode="never",
    analytics_enabled=False,
).launch(server_port=args.port)
