"""What counts as another workflow."""

import copy

import pytest

from kiln.engine.hosts.comfy import workflow

PROMPT = {
    "1": {"class_type": "Loader", "inputs": {"file": "a.safetensors"}},
    "2": {"class_type": "Stack", "inputs": {"model": ["1", 0], "lora_1": {"lora": "b.safetensors", "strength": 1}}},
    "3": {"class_type": "Text", "inputs": {"clip": ["1", 1], "text": "a cat"}},
    "4": {"class_type": "Text", "inputs": {"clip": ["1", 1], "text": "blurry"}},
    "5": {"class_type": "Image", "inputs": {"image": "cat.png"}},
    "6": {
        "class_type": "Sampler",
        "inputs": {"model": ["2", 0], "positive": ["3", 0], "negative": ["4", 0], "image": ["5", 0], "size": [64, 64]},
    },
}


def identity(prompt):
    return workflow.identity(workflow.nodes_that_run(prompt, ["6"]), lambda text: text.endswith(".safetensors"))


@pytest.mark.parametrize(
    ("node", "name", "value", "is_a_change"),
    [
        ("3", "text", "a dog", False),
        ("5", "image", "dog.png", False),
        ("6", "size", [96, 64], False),
        ("2", "lora_1", {"lora": "b.safetensors", "strength": 0.5}, False),
        ("2", "lora_1", {"lora": "c.safetensors", "strength": 1}, True),
        ("1", "file", "c.safetensors", True),
        ("6", "model", ["1", 0], True),
        ("6", "negative", ["3", 0], True),
        ("3", "clip", ["2", 1], True),
        ("3", "clip", ["1", 2], True),
    ],
)
def test_nodes_links_and_model_files_count_and_values_do_not(node, name, value, is_a_change):
    edited = copy.deepcopy(PROMPT)
    edited[node]["inputs"][name] = value
    assert (identity(edited) != identity(PROMPT)) == is_a_change
