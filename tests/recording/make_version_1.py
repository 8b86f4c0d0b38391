"""Wrote version_1.tdb, which stands for the files that users have: never write it again.

It runs only at the first release. Add a script like it for a new version of the format.
"""

import linecache
import sys
from pathlib import Path

import torch

from tdebug.agent import embedded, opened, saved
from tdebug.protocol.launch import Launch
from tdebug.protocol.views import Finding
from tdebug.recording import tdb
from tdebug.tensors.internals import Quiet

SOURCE = """\
import torch
from torch import nn

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))

    def forward(self, x):
        return x * self.weight

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Scale()

    def forward(self, x):
        y = self.scale(x)
        y[:, 1:].relu_()
        return {"y": y, "half": y.to(torch.bfloat16).T}

def loss_fn(out):
    return out["y"].sum()
"""

if __name__ == "__main__":
    names = {}
    linecache.cache["net.py"] = len(SOURCE), None, SOURCE.splitlines(True), "net.py"
    exec(compile(SOURCE, "net.py", "exec"), names)
    x = torch.arange(6.0).reshape(2, 3)
    loaded = embedded.as_loaded(names["Net"](), x, {}, names["loss_fn"], sys._getframe())
    loaded.file, loaded.line = "net.py", 17
    with embedded.visiting(Launch(kind="model", target="net.py")) as session, Path(sys.argv[1]).open("xb") as file:
        session.controller.pause = lambda hit: None
        session.live = opened.run_model(session, loaded)
        with Quiet():
            whole = saved.as_saved(session)
            del whole.extras["random/python"], whole.extras["random/numpy"], whole.extras["random/cpu"]
            place = {"module": "", "file": "net.py", "line": 19}
            whole.findings = [Finding(kind="dead-units", severity="warning", message="One unit is dead.", **place)]
            tdb.write(file, whole, 1000)
