"""What the development commands do where there is no card, and what a server leaves in its folder."""

import os
import subprocess
import sys

import pytest

from devkit.matrix import wide
from devkit.paths import ROOT


@pytest.mark.wide
def test_a_servers_folder_has_no_link_to_the_checkout(server):
    folders = [os.path.join(parent, name) for parent, names, _ in os.walk(server.base) for name in names]
    assert (server.base / "custom_nodes" / "ComfyUI-Kiln" / "engine").is_dir()
    assert not [folder for folder in folders if os.path.islink(folder)]


@pytest.mark.parametrize(("needed", "status", "outcome"), [("1", 1, "1 error"), *wide(("", 0, "1 skipped"))])
def test_without_a_card_the_cuda_tests_skip_with_the_reason_but_fail_in_ci(needed, status, outcome):
    env = os.environ | {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "KILN_TEST_NEEDS_CUDA": needed}
    test = "tests/cuda/test_mock_card.py::test_candidates_tie_until_the_clock_is_set"
    command = [sys.executable, "-m", "devkit.cuda_tests", "-q", "-rs", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == status and outcome in done.stdout and "The mock card needs" in done.stdout, done.stdout
