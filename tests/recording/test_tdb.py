import errno
import json
import math
import os
import re
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tdebug.engine.capture.tracker import Tracker
from tdebug.protocol import tensors, views
from tdebug.protocol.options import Refusal
from tdebug.recording import log, tdb
from tdebug.recording.gradients import gradient_of
from tdebug.recording.lines import Activation, Visit
from tdebug.recording.structure import Fields, Opaque, freeze
from tdebug.recording.tdb import schema

VERSION_1 = Path(__file__).with_name("version_1.tdb")
DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}, key=str)


def holding(*args, budget=1 << 30):
    recording = log.Recording(budget)
    tracker = Tracker(recording.store, watching=False)
    frozen = freeze(args, lambda tensor: tracker.capture(tensor, None))
    recording.begin("op", "f", None, None, 0, None, None).args = frozen
    return recording


def write(path, recording, budget=math.inf):
    with tdb.replacing(path) as file:
        return tdb.write(file, tdb.Saved(recording), budget)


def reopened(path):
    return tdb.load(str(path), 1 << 20).recording.calls[0].args


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.tdb"


def test_a_version_1_file_opens():
    saved = tdb.load(str(VERSION_1), 1 << 20)
    recording = saved.recording
    root, scale = (call for call in recording.calls.values() if call.kind == "module")
    assert scale.result.read().tolist() == [[0, -2, 6], [3, -8, 15]]
    assert root.result["half"].read().equal(torch.tensor([[0, 3], [0, 0], [6, 15]], dtype=torch.bfloat16))
    assert gradient_of(recording, scale.state["weight"]).read().tolist() == [3, 0, 7]
    assert recording.passes[0].loss.summary().mean == 24
    assert recording.source(scale.file, scale.line) == "y = self.scale(x)"
    assert saved.diagnosis.findings[0].line == 19
    assert (saved.event.phase, saved.scene.model) == ("done", "Net  train  cpu  float32")
    assert set(recording.sources) == {"net.py"}


def test_every_field_in_memory_has_a_place_in_the_file():
    kinds = [log.Call, log.Node, log.Pass, log.Event, log.Failure, log.Model, log.Projection, Activation, Visit]
    pairs = [(kind, getattr(schema, kind.__name__)) for kind in (*kinds, tensors.Layout, tensors.Stats, views.Finding)]
    for ours, stored in [*pairs, (log.ModuleInfo, schema.Module)]:
        lacking = set(ours.__struct_fields__) - set(stored.__struct_fields__) - {"shortage"}  # Its finding is saved.
        assert not lacking, "add it to the schema, with a default"


def test_it_is_a_safetensors_file(path):
    write(path, holding(torch.arange(3.0)))
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "1"
        assert file.get_tensor("data").view(torch.float32).tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(path):
    bits = torch.randint(2, (3, 16), dtype=torch.uint8)
    usable = [dtype for dtype in DTYPES if not re.search(r"int[1-7]$", str(dtype))]
    write(path, holding(*(bits.view(dtype) for dtype in usable)))
    for dtype, value in zip(usable, reopened(path), strict=True):
        assert value.tensor().dtype == dtype and value.tensor().view(torch.uint8).equal(bits)


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_keep_their_elements_or_say_why(path):
    x = torch.tensor([[0.0, 1, math.inf], [3, 0, 5]])
    odd = [
        x.T,
        x[0].expand(4, 3),
        x[:0],
        x[1, 2],
        torch.tensor([1 + 2j]).conj(),
        x.to_sparse(),
        x.to_sparse_csr(),
        torch.nested.nested_tensor([x[0], x[1, :2]]),
        torch.quantize_per_tensor(x[1], 0.5, 0, torch.qint8),
        x.to("meta"),
        torch.nn.UninitializedParameter(),
    ]
    recording = holding(*odd)
    write(path, recording)
    values = reopened(path)
    for before, after in zip(recording.calls[0].args, values, strict=True):
        assert (after.layout, after.summary(), after.missing()) == (before.layout, before.summary(), before.missing())
        assert after.missing() or after.read().equal(before.read())
    assert values[5].tensor().is_sparse and "meta" in values[9].missing()


def test_arguments_keep_their_form(path):
    plain = (
        None,
        True,
        2**80,
        -0.5,
        1j,
        "é",
        ...,
        torch.Size([2]),
        torch.float16,
        torch.device("cuda:1"),
        torch.strided,
        torch.channels_last,
        slice(1, None),
        ["value", (0,)],
        {"a": 1, 2: ()},
        Fields(a=1),
        Opaque("<Cache>"),
    )
    recording = holding()
    recording.calls[0].args = (*plain, "\udcff", object())
    write(path, recording)
    *same, text, unknown = reopened(path)
    assert [(type(part), part) for part in same] == [(type(part), part) for part in plain]
    assert (text, unknown) == ("\\udcff", "<object>")


def test_views_of_one_copy_are_stored_once(path):
    x = torch.randn(100, 1000)
    assert write(path, holding(x, x.T, x[3:], x.view(-1))).size < 1.01 * x.nbytes
    assert reopened(path)[2].read().equal(x[3:])


def test_what_is_evicted_or_left_out_keeps_its_statistics(path):
    parts = [torch.randn(1000) for _ in range(5)]
    large, small = torch.nn.Parameter(torch.randn(1000)), torch.nn.Parameter(torch.randn(10))
    recording = holding(*parts, large, small, budget=13_000)
    for value in recording.calls[0].args[-2:]:
        value.name = "weight"
    written = write(path, recording, budget=4000)
    values = reopened(path)
    assert (written.kept, written.lost, written.left_out) == (4, 2, 1)
    assert "evicted" in values[0].missing() and "left out" in values[5].missing() and not values[6].missing()
    assert [v.summary().max for v in values] == [tensor.max().item() for tensor in (*parts, large, small)]


def test_tensors_are_read_on_demand_and_checked(path):
    write(path, holding(torch.ones(100), torch.zeros(100)))
    data = bytearray(path.read_bytes())
    data[520] ^= 1
    path.write_bytes(data)
    ones, zeros = reopened(path)
    assert "fails its checksum" in ones.missing()
    write(path, holding())  # The open one is unaffected.
    assert zeros.read().equal(torch.zeros(100))


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    write(path, holding(1))

    def full(descriptor):
        assert reopened(path) == (1,)  # As a kill at this moment would leave it.
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        write(path, holding(2))
    assert reopened(path) == (1,) and os.listdir(path.parent) == [path.name]


def test_a_file_cut_anywhere_is_called_truncated(path):
    data = VERSION_1.read_bytes()
    for size in [*range(2, 12), *range(12, len(data), 97), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(Refusal, match="is truncated"):
            reopened(path)


def test_no_changed_byte_gets_past_or_crashes(path):
    data = VERSION_1.read_bytes()
    header = json.loads(data[8:512])
    for place in [*range(8), *range(512 + header["index"]["data_offsets"][0], len(data), 41)]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :])
        with pytest.raises(Refusal):
            reopened(path)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "not a plain file"),
        (Path.touch, "it is empty"),
        (lambda path: path.write_text("import torch\n"), "not a tdebug recording"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({}, path), "not a tdebug recording"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "other safetensors file"),
        (lambda path: path.write_bytes(struct.pack("<Q", 3) + b"{{{"), "damaged"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes().replace(b'"1"', b'"9"', 1)), "version 9.*upgrade"),
    ],
)
def test_a_bad_file_gets_a_clear_message(path, make, message):
    make(path)
    with pytest.raises(Refusal, match=message):
        reopened(path)
