"""Compile Report's text, which speaks of the running prompt."""

from ...report import text as report
from ...runtime.engine import DEFAULT
from . import lifecycle, workflow
from .board import Board, Message
from .display import Display
from .host import HOST

_COMPILING = {
    "KilnCompileModel": "Compile Model",
    "KilnCompileVAE": "Compile VAE",
    "KilnCompileCLIP": "Compile CLIP",
    "KilnCompileControlNet": "Compile ControlNet",
    "KilnLoadGraph": "Load Compiled Graph",
    "KilnWarmUp": "Warm Up",
}
_NO_NODE = "This workflow has no compile node, so there is no gain to report."
_ADD_NODE = "Put Compile Model before the sampler. Connect `after` to the last result."
_TOO_EARLY = (
    "Connect `after` to the last result. Until then only the text on the node follows sampling, not its output."
)


def text(node_id: str | None, display: Display) -> str:
    """If more runs come after it, the node's own text is written again when the prompt ends."""
    board = lifecycle.boards.running
    if board is None:
        return report.report(DEFAULT.status(), DEFAULT.stats.runs)
    known = _entries(board)

    def bring_up_to_date() -> None:
        if _entries(board) != known and display.signature:
            lifecycle.boards.add(display.signature, Message(_of_prompt(board, node_id, has_ended=True)), node_id)

    lifecycle.boards.at_end(bring_up_to_date)
    return _of_prompt(board, node_id, has_ended=False)


def _entries(board: Board) -> list[Message]:
    return [entry for card in board.cards.values() if card.kind in _COMPILING for entry, *_ in card.entries]


def _of_prompt(board: Board, node_id: str | None, has_ended: bool) -> str:
    findings, before = report.Findings(), workflow.nodes_that_run(lifecycle.running, [node_id or ""])
    cards = {owner: card for owner, card in board.cards.items() if card.kind in _COMPILING}
    for owner, card in cards.items():
        name = f"{_COMPILING[card.kind]} #{owner}"
        for entry, _, source in card.entries:
            if entry.summary is None:
                if owner in before or has_ended:
                    findings.remarks.append(f"{name}: {entry.text}")
                continue
            reused = "" if entry.prompt_id == board.prompt_id else ", in an earlier run that ComfyUI has reused"
            if entry.gain:
                findings.gains.append((entry.gain.fields(), f" ({source}{reused})"))
            findings.runs.append(f"{name}: {entry.text}")
            for reason, blocks in entry.summary.fallbacks.items():
                findings.fallbacks += [DEFAULT.stats.describe(block, reason, HOST.name) for block in sorted(blocks)]
        has_run = any(entry.summary for entry, *_ in card.entries)
        if not (has_run or has_ended or (owner in before and card.entries) or card.kind == "KilnWarmUp"):
            findings.remarks.append(f"{name} had not been used when this report was made.")
            findings.advice += [_TOO_EARLY] * (_TOO_EARLY not in findings.advice)
    if not cards:
        findings.remarks.append(_NO_NODE)
        findings.advice.append(_ADD_NODE)
    return report.write(DEFAULT.status(), findings)
