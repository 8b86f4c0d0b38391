import pytest
import torch

from tests.lines import programs


@pytest.fixture
def model(device):
    return programs.Block().to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 5, 12).to(device)


@pytest.fixture
def run(debug, model, x):
    return debug(model, x, loss_fn=programs.loss_of)
