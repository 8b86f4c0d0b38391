import sys
import tempfile

import pytest

from tdebug.agent.targets import embedded
from tdebug.agent.targets.diff import worker
from tdebug.agent.targets.diff.coordinator import compare_sides
from tdebug.loading import forget_user_modules
from tdebug.protocol.launch import DiffOptions, Launch
from tdebug.protocol.options import LoadOptions
from tdebug.recording import tdb


@pytest.fixture
def diff(tmp_path, monkeypatch):
    """`diff(a, b)` does the work of both workers and the coordinator. Each side is a target or its options."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(a, b, **options):
        a, b = (LoadOptions(target=side) if isinstance(side, str) else side for side in (a, b))
        launch = Launch(kind="diff", target=a.target, options=a, diff=DiffOptions(other=b, **options), catch=False)
        sides = {"A": a, "B": b}
        runs = {name: tdb.load(own.target, 1 << 20) for name, own in sides.items() if own.target.endswith(".tdb")}
        replies = {}
        for name in [name for name in sides if name not in runs]:
            request, donor = worker.RecordRequest(name, sides[name], launch), next(iter(runs.values()), None)
            with embedded.visiting(launch, embedded.Unattended) as target, tempfile.TemporaryFile() as file:
                replies[name] = worker.record(target.session, request, donor, file, lambda text: None)
                runs[name] = tdb.read(file, name, 1 << 20)
            forget_user_modules()
        return compare_sides(runs, replies, launch.diff, []).comparison

    yield run
    forget_user_modules()
