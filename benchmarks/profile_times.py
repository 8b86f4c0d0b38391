"""The root's time in `profile`, as a multiple of a plain timed run: profile_times.py [WORKLOAD...].

tdebug and two plain processes stay alive and take turns. The second plain process is the control.
"""

import json
import subprocess
import sys
import time
from statistics import median, quantiles

import torch

from benchmarks.workloads import WORKLOADS
from tests.support import TDEBUG

ROUNDS = 8
INPUTS = {"resnet": "8x3x224x224", "gpt2": "1x128:i64", "tiny": "8x64"}
PHASES = ("forward_s", "backward_s")


def time_plainly(name):
    """Answers each line of stdin as tdebug answers `profile`."""
    model, x = WORKLOADS[name]()
    for _ in sys.stdin:
        found = []
        for _ in range(20 if name == "tiny" else 3):
            model.zero_grad()
            start = time.perf_counter()
            result = model(x)
            middle, result = time.perf_counter(), getattr(result, "logits", result)
            seed = torch.randn_like(result)
            again = time.perf_counter()
            result.backward(seed)
            found.append((middle - start, time.perf_counter() - again))
        print(json.dumps({"modules": [dict(zip(PHASES, map(median, zip(*found))))]}), flush=True)


def turn(process):
    print("profile", file=process.stdin, flush=True)
    return next(reply for reply in map(json.loads, process.stdout) if "modules" in reply)["modules"][0]


def compare(name):
    opened = [*TDEBUG, f"benchmarks/workloads.py:{name}()[0]", "-i", INPUTS[name], "--json"]
    plainly = [sys.executable, "-m", __spec__.name, "--plain", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(words, **pipes) for words in (plainly, opened, plainly)]
    rounds = [list(map(turn, processes)) for _ in range(1 + ROUNDS)][1:]
    for process in processes:
        process.communicate()
    for phase in PHASES:
        ours = [2 * tdebug[phase] / (plain[phase] + control[phase]) for plain, tdebug, control in rounds]
        noise = [control[phase] / plain[phase] for plain, _, control in rounds]
        figures = ("{1:.2f} ({0:.2f} to {2:.2f})".format(*quantiles(each)) for each in (ours, noise))
        print(f"{name} {phase}:", ", the control ".join(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        time_plainly(sys.argv[2])
    else:
        for workload in sys.argv[1:] or INPUTS:
            compare(workload)
