"""These tests need a process that was started for them, by `python dev.py test` or `python -m devkit.cuda_tests`."""

import os

import pytest

from devkit import card, cuda_tests


@pytest.fixture(scope="session", autouse=True)
def has_a_card():
    problem = os.environ.get(cuda_tests.PROBLEM, "Start these tests with: python dev.py test tests/cuda")
    if problem:
        (pytest.fail if os.environ.get("KILN_TEST_NEEDS_CUDA") else pytest.skip)(problem)


@pytest.fixture(autouse=True)
def has_no_races(request):
    """On the mock card, every test also checks that its streams waited for each other."""
    if not card.is_mock():
        if request.node.get_closest_marker("mock_card"):
            pytest.skip("needs the mock card")
        yield
        return
    from devkit.card import control

    before = control.counters()["races"]
    yield
    assert "races" in request.fixturenames or control.counters()["races"] == before


@pytest.fixture
def interpreter_replays(monkeypatch):
    """For a test of what is never captured, which then needs no compiler."""
    from kiln.engine.backends.interpreter import Interpreter

    monkeypatch.setattr(Interpreter, "can_replay", True)
    monkeypatch.setattr(Interpreter, "replayed", lambda self, *args, **named: self._compiling.replayed(*args, **named))


@pytest.fixture
def races():
    """Gives the number so far, in a test that makes some on purpose."""
    from devkit.card import control

    before = control.counters()["races"]
    return lambda: control.counters()["races"] - before
