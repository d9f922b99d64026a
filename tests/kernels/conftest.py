import random

import pytest
import torch

from tests.kernels import interpreter


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    if not torch.cuda.is_available():
        interpreter.speed_up(monkeypatch)
