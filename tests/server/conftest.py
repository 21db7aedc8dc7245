"""One server with the pack of faults, for all tests in this folder."""

import pytest

from devkit.lab import Lab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as running:
        yield running
