"""A program that runs freely under --record leaves the same recording as one that is stepped through."""

import gc

import pytest
import torch
from msgspec import Struct
from msgspec.structs import asdict

from tdebug.recording.log import Call, ModuleInfo
from tdebug.recording.values import Value
from tdebug.tensors import internals
from tests.engine.scenarios import SCENARIOS, build
from tests.models import square

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def filled_empty_tensors():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def contents(recording):
    """As plain data. Values and storages are numbered in the order in which they are met."""
    values, storages = {}, {0: 0}

    def plain(item):
        if isinstance(item, Value):
            return "value", values.setdefault(item, len(values))
        if isinstance(item, ModuleInfo):
            return item.path
        if isinstance(item, Struct):
            return plain(asdict(item) | ({"thread": bool(item.thread)} if isinstance(item, Call) else {}))
        if isinstance(item, dict):
            return {key: plain(part) for key, part in item.items()}
        return [plain(part) for part in item] if isinstance(item, tuple | list) else repr(item)

    def described(value):
        storage = storages.setdefault(value.storage, len(storages))
        elements = bool(value.missing()) or repr(value.read().cpu().resolve_conj().tolist())
        return plain(value.layout), storage, value.producer, value.edge, value.name, value.hooked, elements

    parts = ("calls", "top_level", "events", "nodes", "passes", "models")
    found = {part: plain(getattr(recording, part)) for part in parts}
    with internals.Quiet():
        return found | {"values": [described(value) for value in values]}


def recorded(train, make, move):
    """The recording at the end of two steps, and how many stops it took to get there."""
    model, x = make()

    def script():
        for _ in range(2):
            with torch.jit.optimized_execution(False):  # It would make another graph the second time.
                square(model(x)).backward()

    run, stops = train(script, record=True, pause=move != "continue"), 0
    stop = run("where")["stop"]
    while stop["reason"] not in ("exit", "exception"):
        stop, stops = run(move)["stop"], stops + 1
    found = contents(run.session.recording)
    run.close()
    return found, stops


def advance_node_count(device):
    """Each thread numbers its own nodes, and backward goes by those numbers. A device's thread keeps its count from
    run to run, so it is put well ahead of a new thread's, or the two runs' nodes would interleave differently."""

    def make_nodes(gradient):
        with torch.enable_grad():
            leaf = torch.ones(1, requires_grad=True)
            for _ in range(2000):
                leaf.view(1)

    result = torch.ones(1).to(device).requires_grad_() * 2
    result.register_hook(make_nodes)
    result.backward()


def assert_same_either_way(train, make):
    (free, _), (stepped, stops) = (recorded(train, make, move) for move in ("continue", "step"))
    assert stops > 2 and any(node["flows"] for node in free["nodes"].values())
    announced = [sum(node.pop("announced") == "True" for node in each["nodes"].values()) for each in (free, stepped)]
    assert announced[0] <= announced[1] > 0
    for part in stepped:
        assert free[part] == stepped[part], part


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_recording_is_the_same(train, name, device):
    model, x = build(name, device)
    model(x)  # Torch makes some tensors just once.
    advance_node_count(device)
    gc.disable()  # In torch 2.6, collecting what pickling left behind makes a storage look like a new one.
    try:
        assert_same_either_way(train, lambda: build(name, device))
    finally:
        gc.enable()
