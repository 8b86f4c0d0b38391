"""A fault gives the same finding however it is written, and whatever things are called."""

import random
import re
import runpy

import pytest

from tests.diagnosis.programs import batch, check, named

REWRITES = 16
NAMES = ["batch", "batch_norm", "loss", "init", "teacher", "target", "frozen", "mask", "bias", "gate", "ema", "detach"]
CLASSES = ["Net", "BatchedNet", "MyBatchNorm", "FocalLoss", "Teacher", "Dropout2", "Router", "Init"]
# Each `{word:x}` in a program becomes one of these, with x in place of the `$`.
SPELLINGS = {
    "same": [
        "$",
        "$.clone()",
        "$.contiguous()",
        "$.float()",
        "$.to(torch.float32)",
        "$.double().float()",
        "$[:]",
        "$[...]",
        "$.reshape($.shape)",
        "$.view_as($)",
        "torch.cat([$[:3], $[3:]])",
        "torch.concat($.split(4), dim=0)",
        "torch.stack($.unbind(0))",
        "$.clamp(min=-1e9)",
        "torch.clip($, -1e9, 1e9)",
        "($ + 0.0)",
        "(1.0 * $)",
        "$.T.T",
        "$.unsqueeze(0).squeeze(0)",
        "$.narrow(0, 0, 8)",
    ],
    "smooth": [
        "F.gelu($)",
        "F.mish($)",
        "F.silu($)",
        "F.softplus($)",
        "F.hardswish($)",
        "F.logsigmoid($)",
        "F.celu($)",
        "F.elu($)",
        "$.tanh()",
        "torch.erf($)",
        "torch.special.expit($)",
        "$.sinh()",
        "$.atan()",
        "nn.Mish()($)",
    ],
    "minus": [
        "($ - other)",
        "torch.sub($, other)",
        "$.subtract(other)",
        "(other - $)",
        "torch.sub(input=$, other=other)",
    ],
    "softmax1": [
        "$.softmax(1)",
        "$.softmax(dim=-1)",
        "F.softmax($, dim=1)",
        "torch.softmax($, -1)",
        "torch.special.softmax($, 1)",
        "nn.Softmax(1)($)",
    ],
    "softmax0": ["$.softmax(0)", "F.softmax($, dim=-2)", "torch.log_softmax($, 0)", "$.T.softmax(-1).T"],
    "entropy": [
        "F.cross_entropy($, LABELS)",
        "F.cross_entropy(target=LABELS, input=$)",
        "nn.CrossEntropyLoss()($, LABELS)",
        "F.nll_loss($.log_softmax(1), LABELS)",
    ],
    "centre": [
        "$.mean()",
        "torch.mean($)",
        "$.sum() / 48",
        "$.mean(dim=(0, 1))",
        "$.mean(axis=0)",
        "$.sum(0, True) / 8",
    ],
    "cut": ["$.detach()", "$.data", "torch.detach($)", "torch.tensor($.tolist())", "$.round()", "torch.sign($)"],
    "relu": [
        "$.relu()",
        "F.relu($)",
        "torch.relu($)",
        "F.relu($, inplace=True)",
        "F.relu6($)",
        "$.clamp(min=0)",
        "$.clamp_min(0)",
        "F.threshold($, 0, 0)",
    ],
    "log": [
        "$.log()",
        "torch.log($)",
        "$.log2()",
        "$.clone().log_()",
        "$.sqrt()",
        "$.rsqrt()",
        "$.pow(0.5)",
        "$ ** 0.5",
    ],
    "root": ["$.sqrt()", "torch.sqrt($)", "$.pow(0.5)", "$ ** 0.5"],
    "drop": ["F.dropout($)", "F.dropout($, 0.3)", "F.dropout(input=$, p=0.3)", "F.dropout1d($, 0.3)"],
    "join": [
        "torch.cat([$, x], 1)",
        "torch.concat((x, $), dim=-1)",
        "torch.concatenate([$, x], axis=1)",
        "torch.stack([x, $])",
    ],
    "lookup": [
        "x[$]",
        "x.index_select(0, $)",
        "torch.index_select(x, dim=0, index=$)",
        "F.embedding($, x)",
        "torch.embedding(x, $)",
        "x.gather(0, $[:, None])",
        "F.one_hot($, 8)",
        "x[..., $]",
        "x.index_fill(0, $, 1)",
    ],
}
PROGRAM = """
import torch, torch.nn.functional as F
from torch import nn

LABELS = torch.arange(8) % 3

class CLASS(nn.Module):
    def __init__(self):
        super().__init__()
        self.FIRST, self.LAST = nn.Linear(6, {width}), nn.Linear({width}, 3)

    def forward(self, x):
        H = self.FIRST(x)
        {body}

model = CLASS()
"""
# The kind, the width of H, and the lines of `forward`.
FAULTS = {
    "a column against a vector": (
        "silent-broadcast",
        1,
        "other = x[:, 0]; H = {smooth:H}; H = {minus:H}  # here; H = {smooth:H}; return self.LAST(H.mean().view(1))",
    ),
    "softmax before a loss": (
        "double-softmax",
        6,
        "H = self.LAST(H); H = {softmax1:H}  # here; H = {same:H}; H = {same:H}; return {entropy:H}",
    ),
    "softmax twice": ("double-softmax", 6, "H = {softmax1:H}  # here; H = {same:H}; return self.LAST({softmax1:H})"),
    "softmax over the batch": ("batch-mixing", 6, "H = {same:H}; H = {softmax0:H}  # here; return self.LAST({same:H})"),
    "centring over the batch": (
        "batch-mixing",
        6,
        "H = {smooth:H}; other = {centre:H}  # here; return self.LAST({minus:H})",
    ),
    "softmax of one score": (
        "degenerate-softmax",
        1,
        "H = {smooth:H}; H = {softmax1:H}  # here; return self.LAST({same:H})",
    ),
    "a cut": ("no-gradient", 6, "H = {smooth:H}; H = {cut:H}  # here; H = {same:H}; return self.LAST({smooth:H})"),
    "dead units": ("dead-units", 32, "H = H + -30; H = {relu:H}  # here; return self.LAST({same:H})"),
    "a NaN": ("nonfinite-forward", 6, "H = {same:H}; H = {log:H}  # here; H = {same:H}; return self.LAST({smooth:H})"),
    "a root of 0": ("nonfinite-backward", 6, "H = {same:H} * 0; H = {root:H}  # here; return self.LAST({smooth:H})"),
    "dropout in eval": ("dropout-in-eval", 6, "H = {same:H}; return self.LAST({drop:H})  # here"),
    "a lost axis": ("exception", 6, "x = x[:1]; H = H[:1].squeeze(); H = {smooth:H}; return {join:H}  # here"),
    "a bad index": ("exception", 6, "H = LABELS + 7; return {lookup:H}  # here"),
}
SAYS = {"a lost axis": ["squeeze"], "a bad index": ["is out of range"]}


def rewrite(width, body, chance):
    body = re.sub(r"\{(\w+):(\w+)\}", lambda slot: chance.choice(SPELLINGS[slot[1]]).replace("$", slot[2]), body)
    names = dict(
        zip(("FIRST", "LAST", "H"), (f"{name}_" for name in chance.sample(NAMES, 3))), CLASS=chance.choice(CLASSES)
    )
    source = PROGRAM.format(width=width, body=body.replace("; ", "\n        "))
    return re.sub(r"\b(FIRST|LAST|H|CLASS)\b", lambda word: names[word[1]], source)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rewritten_fault_gives_the_same_finding(fault, tmp_path):
    kind, width, body = FAULTS[fault]
    chance = random.Random(fault)
    for number in range(REWRITES):
        file = tmp_path / f"program{number}.py"
        file.write_text(rewrite(width, body, chance))
        print(file.read_text())
        program = runpy.run_path(str(file))
        named(check(program["model"].train(kind != "dropout-in-eval"), batch()), kind, *SAYS.get(fault, []))
