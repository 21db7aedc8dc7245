"""The host's real front end in the system's Chromium."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, sync_playwright

from .server import Server

_SETTINGS = {
    "Comfy.TutorialCompleted": True,  # or a first visit opens the template browser over the canvas
    "Comfy.Minimap.Visible": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # drawing in software takes the processor from the compiler
    "LiteGraph.Canvas.MinFontSizeForLOD": 0,  # labels at any zoom, for the screenshots
}


def chromium() -> str | None:
    names = (os.environ.get("CHROMIUM") or "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def front_end(server: Server, restores_tabs: bool = False) -> Iterator[Page]:
    server.post("/settings", _SETTINGS | {"Comfy.Workflow.Persist": restores_tabs})
    with sync_playwright() as playwright:
        # No name resolves, so the page reaches nothing but the server.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium(), args=["--disable-gpu", offline])
        try:
            page = browser.new_page(viewport={"width": 1500, "height": 850}, reduced_motion="reduce")
            page.set_default_timeout(300_000)
            page.goto(server.url)
            wait_for_workflow(page)
            yield page
        finally:
            browser.close()


def setting(page: Page, name: str, value: Any) -> None:
    page.evaluate("async ([name, value]) => { await app.extensionManager.setting.set(name, value) }", [name, value])


def wait_for_workflow(page: Page) -> None:
    page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow", polling=250)


def command(page: Page, name: str) -> None:
    page.evaluate("async name => { await app.extensionManager.command.execute(name) }", name)


def press_run(page: Page) -> str:
    """Returns the prompt's id."""
    with page.expect_response(lambda response: response.url.endswith("/prompt") and response.request.post_data) as sent:
        page.get_by_test_id("queue-button").click()
    answer = sent.value.json()
    assert not answer["node_errors"]
    return str(answer["prompt_id"])


def load(page: Page, workflow: dict[str, Any]) -> None:
    page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)


def exported(page: Page) -> dict[str, Any]:
    """The open workflow as Export (API) gives it."""
    return dict(page.evaluate("async () => (await app.graphToPrompt()).output"))
