"""Makes one image with Flux, with its tokens split among the processes that torchrun has started.

torchrun --nproc-per-node 2 docs/examples/several_gpus.py path/to/flux
"""

import argparse
import os

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, FluxPipeline

import kiln


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a name that diffusers can load")
    parser.add_argument("--prompt", default="a kiln")
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--output", default="image.png")
    args = parser.parse_args()

    has_cards = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_cards else torch.device("cpu")
    if has_cards:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_cards else "gloo")

    pipe = FluxPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16 if has_cards else torch.float32)
    pipe.to(device).transformer.enable_parallelism(config=ContextParallelConfig(ulysses_degree=dist.get_world_size()))
    kiln.compile_pipe(pipe)

    # Every rank has to start from the same noise.
    noise = torch.Generator().manual_seed(0)
    sizes = {"width": args.size, "height": args.size, "max_sequence_length": pipe.tokenizer_2.model_max_length}
    image = pipe(args.prompt, num_inference_steps=args.steps, generator=noise, **sizes).images[0]
    if dist.get_rank() == 0:
        image.save(args.output)
    print(kiln.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
