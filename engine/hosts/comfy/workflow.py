"""What makes one workflow another: its nodes, links and model files, and not its values or its numbering."""

import graphlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...ir.program import digest

Prompt = Mapping[str, Mapping[str, Any]]

_RESULT = re.compile(r"latent|samples|image|pixels|mask|after")


def links(prompt: Prompt, node_id: str) -> list[tuple[str, str, Any]]:
    """The input name, source node and source slot of each link into a node."""
    inputs = prompt[node_id].get("inputs", {})
    pairs = ((name, value) for name, value in inputs.items() if isinstance(value, list) and len(value) == 2)
    return [(name, source, slot) for name, (source, slot) in pairs if isinstance(source, str) and source in prompt]


def nodes_that_run(prompt: Prompt, outputs: Iterable[str], through_results: bool = True) -> Prompt:
    """Without `through_results` it follows no input that is named like a latent or an image."""
    found, pending = {}, [node_id for node_id in outputs if node_id in prompt]
    while pending:
        node_id = pending.pop()
        if node_id not in found:
            found[node_id] = prompt[node_id]
            pending += [
                source for name, source, _ in links(prompt, node_id) if through_results or not _RESULT.match(name)
            ]
    return found


def signatures(prompt: Prompt) -> dict[str, str]:
    """Equal for nodes that the host's cache takes for one: of the same class and values, with equal nodes before."""
    linked = {node_id: links(prompt, node_id) for node_id in prompt}
    order = graphlib.TopologicalSorter({node_id: [link[1] for link in linked[node_id]] for node_id in prompt})
    found: dict[str, str] = {}
    for node_id in order.static_order():
        inputs = prompt[node_id].get("inputs", {}) | {name: (found[each], slot) for name, each, slot in linked[node_id]}
        found[node_id] = digest(prompt[node_id].get("class_type"), sorted(inputs.items()))
    return found


def _texts(value: Any) -> Iterator[str]:
    """Nodes that stack LoRAs keep each file name in a table, beside its strength."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def identity(prompt: Prompt, is_model_file: Callable[[str], bool]) -> str:
    """Labels each node by its neighbours' labels until that tells no more nodes apart."""
    edges = [(node_id, *link) for node_id in prompt for link in links(prompt, node_id)]
    labels = {}
    for node_id, node in prompt.items():
        values = node.get("inputs", {}).items()
        files = sorted((name, text) for name, value in values for text in _texts(value) if is_model_file(text))
        labels[node_id] = digest(node.get("class_type"), files)
    distinct = 0
    while distinct < len(set(labels.values())):
        distinct = len(set(labels.values()))
        around: dict[str, list[str]] = {node_id: [] for node_id in prompt}
        for target, name, source, slot in edges:
            around[target].append(f"from {name} {slot} {labels[source]}")
            around[source].append(f"to {name} {slot} {labels[target]}")
        labels = {node_id: digest(labels[node_id], sorted(around[node_id])) for node_id in prompt}
    return digest(sorted(labels.values()))
