"""For a file whose `served` fixture is a scripted engine and a client of it, from `tests.scripted.serving`."""

import pytest


@pytest.fixture
def script(served):
    served[0].reset()
    return served[0]


@pytest.fixture
def client(served, script):
    return served[1]
