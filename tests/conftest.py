import gc
import os
import shutil
import tempfile

import pytest
import torch

from tdebug.tensors import devices
from tests.support import Driver

# `make test-gpu` sets this. Torch takes one accelerator in a process, so the stand-in is then left out.
ACCELERATOR = os.environ.get("TDEBUG_TEST_DEVICE", "sim")
if ACCELERATOR == "sim":
    from tests import simdevice


def pytest_collection_modifyitems(items):
    for item in items:
        on_device = getattr(item, "callspec", None) and item.callspec.params.get("device") == ACCELERATOR
        if on_device or "accelerator" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def accelerator():
    """The name of the accelerator: the stand-in, or under `make test-gpu` a real one."""
    if ACCELERATOR != "sim":
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield ACCELERATOR
        return
    simdevice.reset()
    yield ACCELERATOR
    simdevice.reset()
    assert not devices.any_failed()  # This also makes tdebug forget a failure, which a real device never recovers from.


@pytest.fixture(params=["cpu", ACCELERATOR])
def device(request):
    """Runs a test on the CPU, and again on the accelerator."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("accelerator")


@pytest.fixture
def sim(accelerator):
    """The stand-in's counters and switches."""
    if accelerator != "sim":
        pytest.skip("it needs the stand-in's counters and switches")
    gc.collect()  # Else an earlier test's tensors could be freed during this one, and make room under its cap.
    simdevice.reset()
    return simdevice


@pytest.fixture(autouse=True)
def own_programs(monkeypatch):
    """Each test sees only the programs that it started, and none of them outlives it."""
    folder = tempfile.mkdtemp(prefix="tdebug-test-")
    monkeypatch.setenv("TDEBUG_DIR", folder)
    monkeypatch.setenv("XDG_STATE_HOME", folder + "-state")
    yield
    from tdebug.supervisor import registry

    os.environ["TDEBUG_DIR"] = folder
    os.chmod(folder, 0o700)
    for entry in registry.alive():
        if entry.pid != os.getpid():
            os.kill(entry.pid, 9)
    for path in (folder, folder + "-state"):
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def debug():
    """`debug(model, *args)` pauses the model before its root call, and returns a Driver."""
    drivers = []

    def start(*args, **kwargs):
        for driver in drivers:
            driver.close()
        drivers.append(Driver.of_model(*args, **kwargs))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()


@pytest.fixture
def train():
    """`train(function)` runs it as `tdebug run` runs a script, and returns a Driver at the first stop."""
    drivers = []

    def start(function, **script):
        drivers.append(Driver.of_script(function, **script))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()
