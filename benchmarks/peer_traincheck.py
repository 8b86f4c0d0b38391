"""A small MLP's step under TrainCheck's collector, as a multiple of the plain step: peer_traincheck.py BIN.

It rewrites the script that it is given, so it cannot take turns in `overhead.py`.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LOOP = """
import time
import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
x, optimizer, times = torch.randn(64, 32), torch.optim.Adam(model.parameters(), 1e-5), []
for step in range(41):
    start = time.perf_counter()
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    times.append(time.perf_counter() - start)
print("median seconds", sorted(times)[20])
"""


def main(programs):
    environment = os.environ | {"PATH": f"{Path(programs).absolute()}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(LOOP)

        def seconds(command):
            said = subprocess.check_output(command.split(), cwd=folder, env=environment, stderr=subprocess.STDOUT)
            return float(re.search(rb"median seconds ([\d.e-]+)", said)[1])

        before = seconds("python loop.py")
        collected = seconds("traincheck-collect -p loop.py --models-to-track model --output-dir trace")
        print(f"mlp, TrainCheck: {2 * collected / (before + seconds('python loop.py')):.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
