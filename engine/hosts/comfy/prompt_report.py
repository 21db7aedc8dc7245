"""Compile Report's text, which speaks of one prompt."""

from ...report import text as report
from ...runtime.engine import DEFAULT
from . import lifecycle, workflow
from .board import RELOADS, SWITCH, SWITCH_KIND, Board, Message
from .display import Display
from .host import HOST

_COMPILING = {
    "KilnCompileModel": "Compile Model",
    "KilnCompileVAE": "Compile VAE",
    "KilnCompileCLIP": "Compile CLIP",
    "KilnCompileControlNet": "Compile ControlNet",
    "KilnLoadGraph": "Load Compiled Graph",
    "KilnWarmUp": "Warm Up",
    SWITCH_KIND: "Kiln's switch",
}
_NO_NODE = "This workflow has no compile node, so there is no gain to report."
_ADD_NODE = "Put Compile Model before the sampler. Connect `after` to the last result."
_TOO_EARLY = (
    "Connect `after` to the last result. Until then only the text on the node follows sampling, not its output."
)


def show(node_id: str | None, display: Display) -> str:
    """The node's own text is written again if more runs come after it, or their builds end."""
    board = lifecycle.boards.running
    if board is None:
        display.show(text := report.report(DEFAULT.status(), DEFAULT.stats.runs))
        return text
    known, text = _news(board), of_prompt(board, node_id)

    def rewrite() -> str:
        nonlocal known, text
        if (news := _news(board)) != known:
            known, text = news, of_prompt(board, node_id)
        return text

    display.show(text, rewrite=rewrite)
    return text


def _news(board: Board) -> list[tuple[Message, str, bool]]:
    entries = (entry for card in board.cards.values() if card.kind in _COMPILING for entry, *_ in card.entries)
    return [(entry, entry.text, entry.overstates) for entry in entries]


def of_prompt(board: Board, node_id: str | None = None) -> str:
    """For a Compile Report node, or else for the indicator."""
    is_early = board.is_running and node_id is not None
    prompt = lifecycle.running if is_early else {}
    findings, before = report.Findings(), workflow.nodes_that_run(prompt, [node_id or ""])
    cards = {owner: card for owner, card in board.cards.items() if card.kind in _COMPILING}
    for owner, card in cards.items():
        name = _COMPILING[card.kind] + f" #{owner}" * (owner != SWITCH)
        for entry, _, source in card.entries:
            if entry.summary is None:
                if owner in before or owner == SWITCH or not is_early:
                    findings.remarks.append(f"{name}: {entry.text}")
                continue
            reused = "" if entry.prompt_id == board.prompt_id else ", in an earlier run that ComfyUI has reused"
            if entry.overstates:
                findings.remarks.append(f"{name} ({source}): {RELOADS}")
            elif entry.gain:
                findings.gains.append((entry.gain.fields(), f" ({source}{reused})"))
            findings.runs.append(f"{name}: {entry.text}")
            for reason, blocks in entry.summary.fallbacks.items():
                findings.fallbacks += [DEFAULT.stats.describe(block, reason, HOST.name) for block in sorted(blocks)]
        has_run = any(entry.summary for entry, *_ in card.entries)
        if has_run or card.kind == "KilnWarmUp" or (card.entries and (owner in before or not is_early)):
            continue
        if owner == SWITCH and (card.entries or len(cards) > 1):
            continue
        if is_early and not _comes_after_use(prompt, node_id, owner):
            findings.remarks.append(f"{name} had not been used when this report was made.")
            findings.advice += [_TOO_EARLY] * (_TOO_EARLY not in findings.advice)
        else:
            findings.remarks.append(f"{name} has had no model to run in this prompt.")
    if not cards:
        findings.remarks.append(_NO_NODE)
        findings.advice.append(_ADD_NODE)
    return report.write(DEFAULT.status(), findings)


def _comes_after_use(prompt: workflow.Prompt, report_id: str | None, owner: str) -> bool:
    """Whether the report waits for all nodes that take this one's result."""
    before = workflow.nodes_that_run(prompt, [report_id or ""]).keys() - {report_id}
    users = {each for each in prompt if any(source == owner for _, source, _ in workflow.links(prompt, each))}
    return bool(before) if owner == SWITCH else bool(users) and users <= before
