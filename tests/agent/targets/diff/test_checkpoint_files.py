import json
import math

import pytest
import safetensors.torch
import torch
from torch import nn

from tdebug.agent.targets.diff.checkpoint_files import are_checkpoints, compare_files
from tdebug.protocol.launch import DiffOptions
from tdebug.protocol.options import LoadOptions, Refusal
from tests.support import eventually, processes, tdebug
from tests.terminal import Terminal


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return dict(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6), nn.Conv2d(2, 3, 2), nn.BatchNorm1d(6)).state_dict())


def compare(a, b, names=("a.pt", "b.pt"), **options):
    for contents, name in zip((a, b), names):
        (safetensors.torch.save_file if name.endswith(".safetensors") else torch.save)(contents, name)
    diff = DiffOptions(other=LoadOptions(target=names[1]), **options)
    return compare_files(LoadOptions(target=names[0]), diff, lambda text: None).comparison


def verdicts(comparison):
    return {pair.tensor: pair.verdict for pair in comparison.calls if pair.verdict != "same"}


@pytest.mark.parametrize("name", ["b.pt", "b.pth", "b.bin", "b.ckpt", "b.safetensors"])
def test_the_same_tensors_in_any_format_are_the_same(state, name):
    state["0.bias"][0] = math.nan
    found = compare(state, state, ("a.pt", name))
    assert are_checkpoints("a.pt", name) and (found.first_divergence, verdicts(found)) == (None, {})
    assert [pair.module for pair in found.calls] == list(state)


@pytest.mark.parametrize(
    "key, change, relation",
    [
        ("0.weight", torch.t, "transpose"),
        ("1.weight", torch.t, "transpose"),
        ("2.weight", lambda w: w.permute(2, 3, 1, 0), "transpose"),
        ("1.weight", lambda w: w.reshape(4, 6), "reshape"),
        ("1.weight", lambda w: w.roll(1, 0), "permutation"),
        ("1.weight", lambda w: w[:5], "shape"),
        ("1.weight", lambda w: w.bfloat16().float(), "rounded"),
        ("1.weight", lambda w: w.nextafter(w + 1), "values"),
        ("1.weight", lambda w: (w * 1.1).half(), "values"),
        ("1.bias", lambda w: w / 0, "values"),
        ("3.num_batches_tracked", lambda n: n + 1, "values"),
    ],
)
def test_a_changed_tensor_is_named_with_how_it_differs(state, key, change, relation):
    found = compare(state, state | {key: change(state[key])})
    assert verdicts(found) == {key: "diverges"} and found.first_divergence.relation == relation


def test_the_figures_are_those_of_plain_torch_and_tolerances_apply(state):
    a, other = state["0.weight"].double(), state | {"0.weight": state["0.weight"] + torch.randn(4, 4) * 1e-3}
    found, error = compare(state, other).first_divergence, other["0.weight"].double() - a
    assert (found.max_abs, found.relative) == pytest.approx((float(error.abs().max()), float(error.norm() / a.norm())))
    assert (
        verdicts(compare(state, other, rtol=0.1))
        == verdicts(compare(state, other, atol=0.1))
        == {"0.weight": "rounding"}
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn], ids=str)
def test_a_cast_is_rounding_and_is_said(state, dtype):
    found = compare(state, state | {"0.weight": state["0.weight"].to(dtype)})
    assert verdicts(found) == {"0.weight": "rounding"} and str(dtype).removeprefix("torch.") in found.calls[0].note


@pytest.mark.parametrize("a, b", [([2**60], [2**60 + 1]), ([-1e9], [-math.inf]), ([True], [False])])
def test_differences_that_floats_would_hide(state, a, b):
    assert verdicts(compare(torch.tensor(a), torch.tensor(b))) == {"tensor": "diverges"}


def test_a_missing_key_diverges_unless_it_is_tied(state):
    found = compare(state | {"old": torch.ones(1)}, state | {"new": torch.ones(1)})
    assert [(p.module, p.other, p.relation) for p in found.calls[-2:]] == [
        ("old", None, "missing"),
        (None, "new", "missing"),
    ]
    assert found.first_divergence.module == "old"
    found = compare(state | {"head": state["0.weight"]}, state, ("a.pt", "b.safetensors"))
    assert (found.first_divergence, verdicts(found)) == (None, {"head": "unpaired"})


def test_keys_are_paired_through_wrappers_and_a_map(state):
    assert not verdicts(compare(state, {f"module.{key}": tensor for key, tensor in state.items()}))
    renamed = {key.replace("0.", "stem."): tensor for key, tensor in state.items()}
    assert len(verdicts(compare(state, renamed))) == 4 and not verdicts(
        compare(state, renamed, renames=[("0", "stem")])
    )


def test_training_checkpoints_are_compared_whole_and_with_their_exports(state):
    def training(epoch):
        return {"state_dict": state, "optimizer": {"state": {0: {"exp_avg": [torch.ones(2) * epoch]}}}, "epoch": epoch}

    found = compare(training(1), training(2))
    assert (
        verdicts(found) == {"optimizer.state.0.exp_avg.0": "diverges"} and "epoch (1 in A, 2 in B)" in found.notes[-1]
    )
    found = compare(training(1), state, ("a.ckpt", "b.safetensors"))
    assert not verdicts(found) and "Only ['state_dict'] of A is compared" in " ".join(found.notes)


def test_the_first_difference_in_a_safetensors_file_is_that_of_the_earliest_layer(state):
    a, b = ({f"h.{n}.w": torch.randn(2) for n in (10, 2)} for _ in range(2))
    assert compare(a, b, ("a.safetensors", "b.safetensors")).first_divergence.module == "h.2.w"


def test_what_cannot_be_compared_is_refused(state):
    with pytest.raises(Refusal, match="b.pt holds no tensors"):
        compare(state, {"epoch": 1})
    with pytest.raises(Refusal, match="b.pt holds pickled Python objects"):
        compare(state, nn.ReLU())
    with pytest.raises(Refusal, match="only --map, --rtol and --atol apply"):
        compare(state, state, weights_of="a")


def test_two_script_archives_are_still_models(state):
    torch.jit.script(nn.Linear(2, 2)).save("model.pt")
    assert not are_checkpoints("model.pt", "model.pt")


def test_the_command_and_the_screen(state, tmp_path):
    compare(state, state | {"0.weight": state["0.weight"].T})
    done = tdebug("diff", "a.pt", "b.pt", "--json")
    found = json.loads(done.stdout)["first_divergence"]
    assert (done.returncode, found["module"], found["relation"]) == (1, "0.weight", "transpose")
    done = tdebug("diff", "a.pt", "a.pt")
    assert done.returncode == 0 and "No divergence: every paired tensor is identical" in done.stdout.splitlines()[0]
    done = tdebug("diff", "a.pt", "absent.pt")
    assert done.returncode == 2 and "No such file: absent.pt" in done.stderr
    with Terminal("diff", "a.pt", "b.pt", cwd=tmp_path) as terminal:
        terminal.see("First divergence: 0.weight", "the transpose of A's", "B - A").press("q").ends()
    eventually(lambda: not processes())
