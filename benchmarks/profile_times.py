"""`tdebug profile`'s time for the root, as a multiple of a plain timed run just before it and just after."""

import json
import sys
import time
from statistics import median

import torch

from benchmarks.growth import output
from benchmarks.workloads import WORKLOADS
from tests.support import TDEBUG

ROUNDS = 5
INPUTS = {"resnet": "8x3x224x224", "gpt2": "1x128:i64", "tiny": "8x64"}


def plain(name):
    (model, x), found = WORKLOADS[name](), []
    for _ in range(30 if name == "tiny" else 8):
        model.zero_grad()
        start = time.perf_counter()
        result = model(x)
        middle, result = time.perf_counter(), getattr(result, "logits", result)
        seed = torch.randn_like(result)
        again = time.perf_counter()
        result.backward(seed)
        found.append((middle - start, time.perf_counter() - again))
    return [median(each) for each in zip(*found[1:])]


def main():
    for name, shape in INPUTS.items():
        timed, ours = [json.loads(output(sys.executable, "-m", __spec__.name, name))], []
        for _ in range(ROUNDS):
            said = output(*TDEBUG, "profile", f"benchmarks/workloads.py:{name}()[0]", "-i", shape, "--json")
            ours.append(json.loads(said)["modules"][0])
            timed.append(json.loads(output(sys.executable, "-m", __spec__.name, name)))
        for side, phase in enumerate(("forward_s", "backward_s")):
            ratios = sorted(2 * root[phase] / (a[side] + b[side]) for root, a, b in zip(ours, timed, timed[1:]))
            print(f"{name} {phase}: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)


if __name__ == "__main__":
    print(plain(sys.argv[1])) if sys.argv[1:] else main()
