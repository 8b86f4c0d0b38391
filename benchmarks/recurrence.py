"""A loop of 20,000 GRUCell calls, forward and backward: the whole process's time and memory, over a plain run's."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.growth import PEAK, output
from tests.support import TDEBUG, write

LOOP = f"""
    import torch

    class Loop(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(16, 32)

        def forward(self, x):
            hidden = None
            for row in x:
                hidden = self.cell(row, hidden)
            return hidden

    model, example_inputs, loss_fn = Loop(), torch.randn(20_000, 4, 16), torch.mean
    if __name__ == "__main__":
        loss_fn(model(example_inputs)).backward()
        print({PEAK})
"""


def cost(*words):
    start = time.perf_counter()
    memory = int(output(*words).split()[-1])
    return time.perf_counter() - start, memory


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = write(Path(folder, "loop.py"), LOOP)
        ways = {
            "run": ["run", "--no-pause", file],
            "run --record": ["run", "--no-pause", "--record", file],
            "opened": [file, "--batch", "-cc", "-cc", "-c", PEAK],
        }
        for name, words in ways.items():
            before, ours, after = cost(sys.executable, file), cost(*TDEBUG, *words), cost(sys.executable, file)
            print(f"{name}: time {2 * ours[0] / (before[0] + after[0]):.1f}, memory {ours[1] / before[1]:.1f}")


if __name__ == "__main__":
    main()
