"""What the Kiln nodes of one prompt show, and the switch's indicator. Texts are worded when they are asked for.

The host serves a node's result from its cache to any prompt in which that node has the same inputs, whatever the ids.
So text is tied to signatures: of the node that shows it, and of the node whose work it describes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ...report.gain import Gain
from ...report.summary import Summary, plural
from . import workflow

# The switch has a card as a node does. This is its id and its signature.
SWITCH, SWITCH_KIND = "kiln:auto", "KilnAuto"
STOPPED = "It was stopped before it had finished."

# These run in each prompt, and speak of that moment.
_NEVER_REUSED = ("KilnReport", "KilnBenchmark", "KilnFreeCache", "KilnSaveGraph")
_MAX_ENTRIES = 16
_REUSED = "That was an earlier run, whose result ComfyUI has reused."
_FREED = "Kiln's cache has been freed since."
RELOADS = "With Free Cache, each run loads its graphs again. The next one shows what is left of the gain."


@dataclass(eq=False)
class Message:
    # All of it, or what follows the summary.
    words: str
    # Only for a run of a model.
    summary: Summary | None = None
    is_finished: bool = True
    # Tells apart the models of one sampler.
    model: int | None = None
    # For the indicator, where there is no summary.
    label: str = ""
    # For words that quote other messages: gives them anew.
    rewrite: Callable[[], str] | None = None
    # The prompt and the signature of the node that was executing.
    prompt_id: str = ""
    source: str = ""
    is_freed: bool = False

    @property
    def text(self) -> str:
        return f"{self.summary or ''} {self.words}".strip()

    @property
    def gain(self) -> Gain | None:
        return self.summary.gain if self.summary and self.is_finished else None

    @property
    def overstates(self) -> bool:
        """Whether its gain counts on graphs that stay loaded, in a workflow that frees them."""
        return bool(self.is_freed and self.gain and self.gain.state == "faster" and not self.gain.reload_seconds)

    def briefly(self) -> str:
        if not self.is_finished:
            return "stopped"
        if self.summary is None:
            return self.label
        outlook, in_int8 = self.summary.outlook(), self.summary.eight_bits and self.summary.eight_bits.errors
        state = outlook[0] if outlook else "measuring" if self.overstates or not self.gain else self.gain.briefly()
        left = len(set().union(*self.summary.fallbacks.values()))
        return ", ".join([state, *["int8"] * bool(in_int8), *[f"{plural(left, 'block')} left to ComfyUI"] * bool(left)])


@dataclass
class Card:
    """Of one Kiln node."""

    kind: str
    signature: str
    # With the id and the name of the node that each came from.
    entries: list[tuple[Message, str, str]] = field(default_factory=list)
    progress: str = ""


class Board:
    def __init__(self, prompt_id: str, client_id: str | None, prompt: workflow.Prompt, is_auto: bool = False) -> None:
        self.prompt_id, self.client_id, self.is_running = prompt_id, client_id, True
        kinds = {node_id: str(node.get("class_type")) for node_id, node in prompt.items()}
        ours = [node_id for node_id in prompt if kinds[node_id].startswith("Kiln")]
        # Both are dropped when the prompt ends.
        self._prompt, self._signatures = prompt, workflow.signatures(prompt) if ours or is_auto else {}
        self.cards = {node_id: Card(kinds[node_id], self._signatures[node_id]) for node_id in ours}
        if is_auto:
            self.cards[SWITCH] = Card(SWITCH_KIND, SWITCH)

    def end(self) -> None:
        self.is_running, self._prompt, self._signatures = False, {}, {}

    def _listed(self, node_id: str | None) -> str | None:
        """A node that another has made at run time has an id that starts with its maker's."""
        return next((each for each in (node_id, str(node_id).partition(".")[0]) if each in self._prompt), None)

    def signature(self, node_id: str | None) -> str | None:
        return self._signatures.get(self._listed(node_id) or "")

    def owners(self, signature: str | None, executing: str | None) -> list[str]:
        """The Kiln nodes that have this signature. Of equal ones, those that feed the executing node."""
        equal = [node_id for node_id, card in self.cards.items() if card.signature == signature]
        if len(equal) > 1 and (start := self._listed(executing)):
            for through_results in (False, True):
                before = workflow.nodes_that_run(self._prompt, [start], through_results)
                if feeding := [node_id for node_id in equal if node_id in before]:
                    return feeding
        return equal

    def inherit(self, earlier: Iterable["Board"]) -> None:
        """Takes over the texts of work that the host need not repeat. `earlier` starts with the latest."""
        wanted = {card.signature for card in self.cards.values() if card.kind not in _NEVER_REUSED}
        for board in earlier:
            found = [card for card in board.cards.values() if card.signature in wanted]
            wanted -= {card.signature for card in found}
            for card in found:
                for entry, *_ in card.entries:
                    sources = (node_id for node_id, each in self._signatures.items() if each == entry.source)
                    for source in sources if entry.is_finished else ():
                        for owner in self.owners(card.signature, source):
                            self._put(self.cards[owner], entry, source)

    def add(self, owner: str, entry: Message, executing: str | None) -> None:
        source = self._listed(executing) or owner
        entry.prompt_id, entry.source = self.prompt_id, self._signatures.get(source, source)
        card = self.cards[owner]
        card.progress = ""

        def stays(old: Message, old_source: str) -> bool:
            if old_source != source:
                # What the node said before it was used gives way.
                return old_source != owner and source != owner
            if old.prompt_id != self.prompt_id or source == owner:
                return False
            if old.model and entry.model and old.model != entry.model:
                return True
            return old.gain is not None and (entry.gain is None or entry.gain.resolution != old.gain.resolution)

        card.entries = [each for each in card.entries if stays(*each[:2])]
        # A ControlNet that was called for one prompt and not for the other has run.
        if entry.summary or entry.model or all(each[1] != source for each in card.entries):
            self._put(card, entry, source)

    def _put(self, card: Card, entry: Message, source: str) -> None:
        if all(each[0] is not entry for each in card.entries):
            node = self._prompt.get(source, {"class_type": "Kiln"})
            title = meta.get("title") if isinstance(meta := node.get("_meta"), dict) else None
            name = f"{str(title or node.get('class_type'))[:60]} #{source}"
            card.entries = [*card.entries, (entry, source, name)][-_MAX_ENTRIES:]

    def rewrite(self) -> list[str]:
        """Returns the nodes whose text has changed."""
        changed = []
        for owner, card in self.cards.items():
            for entry, *_ in card.entries:
                if entry.rewrite and (words := entry.rewrite()) != entry.words:
                    entry.words = words
                    changed.append(owner)
        return changed

    def text(self, owner: str) -> str:
        card, paragraphs = self.cards[owner], []
        entries = [entry for entry, *_ in card.entries]
        has_figure = any(entry.gain and entry.gain.speedup for entry in entries)
        for entry, _, name in card.entries:
            gain, lines = entry.gain, [entry.text]
            if gain:
                words = "This run was not timed." if has_figure and gain.state == "measuring" else str(gain)
                words = RELOADS if entry.overstates else words
                place = f"{gain.model} at {gain.resolution}" if owner == SWITCH else gain.resolution
                lines.append(f"{name}, {place}. {words}" if entries[1:] or owner == SWITCH else words)
            lines += [_REUSED] * bool(entry.summary and entry.prompt_id != self.prompt_id)
            lines += [_FREED] * entry.is_freed
            paragraphs.append("\n".join(lines))
        return "\n\n".join(filter(None, [card.progress, *paragraphs]))

    def briefly(self, owner: str) -> str:
        """For the indicator, and for a closed subgraph."""
        card = self.cards[owner]
        states = list(filter(None, dict.fromkeys(entry.briefly() for entry, *_ in card.entries)))
        return card.progress or "; ".join(states[:3]) + "; ..." * bool(states[3:])

    def builds(self, owner: str) -> set[object]:
        """Those that its runs have left in the background, and that have not ended."""
        summaries = (entry.summary for entry, *_ in self.cards[owner].entries if entry.summary)
        return {ended for summary in summaries for ended in summary.background if not ended.done()}

    def message(self, owner: str) -> dict[str, Any]:
        gains = [entry.gain.fields() for entry, *_ in self.cards[owner].entries if entry.gain]
        return {"node": owner, "text": self.text(owner), "prompt_id": self.prompt_id, "gains": gains}

    def snapshot(self) -> dict[str, Any]:
        nodes = {
            owner: {"type": card.kind, "text": self.text(owner), "brief": self.briefly(owner)}
            | {"busy": bool(card.progress), "building": len(self.builds(owner))}
            for owner, card in self.cards.items()
        }
        return {"prompt_id": self.prompt_id, "running": self.is_running, "nodes": nodes}
