import copy
import math
import sys
import tempfile

import pytest
import torch

from tdebug.agent.targets import embedded
from tdebug.agent.targets.model import run_model
from tdebug.diff import Side, compare_runs
from tdebug.protocol.launch import Launch
from tdebug.recording import tdb
from tdebug.tensors.internals import Quiet


def _record(model, *args, device=None, dtype=None, autocast=None, loss_fn=None, memory=None):
    if isinstance(model, torch.nn.Module):
        model = copy.deepcopy(model).to(device, dtype)
    args = [
        x.detach().to(device, dtype if x.is_floating_point() else None, copy=True).requires_grad_(x.requires_grad)
        for x in args
    ]
    loaded = embedded.as_loaded(model, args, {}, loss_fn, sys._getframe(1))
    loaded.autocast = autocast
    with embedded.visiting(
        Launch(kind="model", target="test", catch=False, memory=memory), embedded.Unattended
    ) as target:
        session = target.session
        torch.manual_seed(1)
        run_model(session, loaded)
        assert session.recording.failure is None, session.recording.failure.traceback
        with tempfile.TemporaryFile() as file, Quiet():  # As `diff` does, while `.grad` still holds the gradients.
            tdb.write(file, tdb.Saved(session.recording), math.inf)
            return Side(tdb.read(file, "the recording", 1 << 28).recording)


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """Threads only wait for each other on tensors this small."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def record():
    """`record(model, *args)` runs a copy of the model forward and backward."""
    return _record


@pytest.fixture
def compare():
    """`compare(a, b, *args)` records two models; `device`, `dtype` and `autocast` are for the second."""

    def both(a, b, *args, device=None, dtype=None, autocast=None, loss_fn=None, memory=None, **options):
        first = _record(a, *args, loss_fn=loss_fn, memory=memory)
        second = _record(b, *args, device=device, dtype=dtype, autocast=autocast, loss_fn=loss_fn, memory=memory)
        with Quiet():
            return compare_runs(first, second, **options).comparison

    return both
