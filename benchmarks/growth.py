"""How time and memory grow with the number of calls, and whether memory keeps to its budget."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import TDEBUG, write

PEAK = "int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) * 1024"
CHAIN = """
    import torch

    class Cell(torch.nn.Module):
        def forward(self, x):
            return x.neg()

    class Loop(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.cell = torch.nn.Linear(8, 8), Cell()

        def forward(self, x):
            x = self.first(x)
            for _ in range({calls}):
                x = self.cell(x)
            return x

    model, example_inputs = Loop(), torch.randn(4, 8)
"""
WIDE = f"""
    import torch
    model = torch.nn.Sequential(*(layer for _ in range(80) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())))
    example_inputs = torch.randn(32768, 64)
    loss_fn = torch.mean
    if __name__ == "__main__":
        loss_fn(model(example_inputs)).backward()
        print({PEAK})
"""
WIDE_BUDGET = 256 << 20  # Its outputs and their gradients come to ten times this.
LONG = f"""
    import torch
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100_000):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if step in (999, 99_999):
            print({PEAK})
"""


def output(*words):
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout


def costs(model):
    """Seconds for each stage, and the memory that they added."""
    with subprocess.Popen(
        [*TDEBUG, model, "--json"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as debugger:

        def run(*lines):
            start = time.perf_counter()
            for line in lines:
                print(line, file=debugger.stdin, flush=True)
                reply = json.loads(debugger.stdout.readline())
                assert reply["ok"], reply
            return reply.get("value") or time.perf_counter() - start

        before = run(PEAK)
        found = {"recording": run("c", "c"), "graph": run("graph --depth 0"), "check": run("findings")}
        return found | {"memory": run(PEAK) - before}


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = 1000, 10_000, 100_000
        found = [costs(write(folder / "chain.py", CHAIN.format(calls=calls))) for calls in sizes]
        for stage in found[0]:
            each = [cost[stage] / calls for cost, calls in zip(found, sizes)]
            unit = f"{each[0] / 1000:.1f} KB" if stage == "memory" else f"{each[0] * 1e6:.0f} µs"
            print(
                f"{stage}: {unit} a call at 1,000; times {each[1] / each[0]:.2f} at 10,000, "
                f"{each[2] / each[0]:.2f} at 100,000"
            )
        wide = write(folder / "wide.py", WIDE)
        plain = int(output(sys.executable, wide))
        debugged = int(
            output(*TDEBUG, wide, f"--memory={WIDE_BUDGET}", "--batch", "-cc", "-cc", "-c", PEAK).split()[-1]
        )
        print(f"peak memory / (plain + budget), at ten times the budget: {debugged / (plain + WIDE_BUDGET):.2f}")
        early, late = map(int, output(*TDEBUG, "run", "--no-pause", write(folder / "long.py", LONG)).split())
        print(f"peak memory after 100,000 watched steps / after 1,000: {late / early:.3f}")


if __name__ == "__main__":
    main()
