import os
import shutil
import tempfile

import pytest

from tests.support import Driver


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
