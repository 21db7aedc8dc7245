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
    "Comfy.Workflow.Persist": False,
    "LiteGraph.Canvas.MaximumFps": 5,  # drawing in software takes the processor from the compiler
    "LiteGraph.Canvas.MinFontSizeForLOD": 0,  # labels at any zoom, for the screenshots
}


def chromium() -> str | None:
    names = (os.environ.get("CHROMIUM") or "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def front_end(server: Server) -> Iterator[Page]:
    server.post("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        # No name resolves, so the page reaches nothing but the server.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium(), args=["--disable-gpu", offline])
        try:
            page = browser.new_page(viewport={"width": 1500, "height": 850}, reduced_motion="reduce")
            page.set_default_timeout(300_000)
            page.goto(server.url)
            page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow", polling=250)
            yield page
        finally:
            browser.close()


def load(page: Page, workflow: dict[str, Any]) -> None:
    page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)


def exported(page: Page) -> dict[str, Any]:
    """The open workflow as Export (API) gives it."""
    return dict(page.evaluate("async () => (await app.graphToPrompt()).output"))
