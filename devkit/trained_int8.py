"""The error of `precision: int8` on trained transformers. `python -m devkit.trained_int8` prints it."""

import copy
from typing import Any

import torch

from . import int8, trained
from .meter import counting, relative_error
from .paths import import_kiln

# From Google and Meta, under Apache-2.0.
MODELS = ("google-t5/t5-small", "facebook/dinov2-small", "google/vit-base-patch16-224")
_PROMPTS = (
    "An old lighthouse on a rocky coast at dusk, with waves breaking below and gulls circling in a stormy sky.",
    "A glazed clay teapot on a potter's bench in morning light, beside a row of unfired cups and a wet sponge.",
    "Two children fly a red kite above a field of barley, while their dog sleeps in the shade of an oak.",
    "A narrow street in the rain at night, where neon signs are mirrored in the puddles and a cyclist hurries home.",
    "The cabin of a wooden sailing boat, with charts on the table, a brass lamp, and a cat on the bunk.",
    "A mountain hut under fresh snow, smoke rising from its chimney, and ski tracks leading down to the forest.",
)


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """With real inputs: prompts, or a picture that a trained diffusion model has made. Raises OSError if offline."""
    import transformers

    if "t5" in name:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(list(_PROMPTS), padding=True, return_tensors="pt")
        return transformers.T5EncoderModel.from_pretrained(name).eval(), dict(tokens)
    return transformers.AutoModel.from_pretrained(name).eval(), {"pixel_values": trained.picture(224)}


@torch.no_grad()
def measure(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Errors are of the last hidden state. The device is not asked whether it gains."""
    kiln, expected, stored = import_kiln(), model(**inputs)[0], copy.deepcopy(model)
    for layer in stored.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(layer.weight.to(torch.float8_e4m3fn))
    with int8.winning(), counting() as rose:
        actual = kiln.compile_module(model, options={"precision": "int8"})(**inputs)[0]
    (row,) = (row for row in kiln.status()["int8"] if row["model"] == type(model).__name__)
    return {
        "int8": relative_error(actual, expected),
        "fp8 weights": relative_error(stored(**inputs)[0], expected),
        "blocks": row["blocks"],
        "of": row["blocks"] + sum(row["exact"].values()),
        "worst block": row["error"],
        "graph calls": rose["graph_calls"],
        "eager calls": rose["eager_calls"],
    }


if __name__ == "__main__":
    for each in MODELS:
        print(each, measure(*load(each)))
