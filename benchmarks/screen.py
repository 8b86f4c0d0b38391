"""What the screen costs, measured on the real program in a 120×40 pty."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tdebug.supervisor import registry
from tests.support import ROOT, write
from tests.terminal import Terminal

SIZE = 120, 40
IMPORT = "import os, runpy, sys; runpy.run_path(sys.argv[1]); os._exit(0)"  # Without the time that exiting takes.
CHAIN = """
    import torch
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range({calls} + 40)))
    example_inputs = torch.randn(4, 8)
"""
HUGE = """
    import torch
    class Spread(torch.nn.Module):
        def forward(self, x):
            return x.repeat(1, 1, 125, 125)
    model = torch.nn.Sequential(Spread(), torch.nn.AdaptiveAvgPool2d(1))
    example_inputs = torch.randn(1, 1000, 4, 4)
"""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def quiet(terminal, seconds=0.3):
    """Read until the screen stops changing, and return how many bytes came."""
    total = 0
    while count := terminal.read(seconds):
        total += count
    return total


def raw_until(terminal, marker):
    """Wait without emulating the terminal, which would take a core from the program."""
    received = b""
    while marker not in received:
        received += os.read(terminal.master, 1 << 16)


def start_up():
    sample = str(ROOT / "sample_models" / "cnn.py")
    frames, stops = [], []
    for _ in range(9):
        torch_alone = seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"]))
        file_alone = seconds(lambda: subprocess.run([sys.executable, "-c", IMPORT, sample]))
        start = time.perf_counter()
        with Terminal(sample, size=SIZE) as terminal:
            raw_until(terminal, b"Calls")
            frames.append((time.perf_counter() - start) / torch_alone)
            raw_until(terminal, b"before ShapeNet")
            stops.append((time.perf_counter() - start) / file_alone)
            terminal.press("q").ends()
    for name, ratios in (("first frame / import torch", frames), ("first stop / importing the file", stops)):
        print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def traffic():
    for sample in ("cnn", "gpt"):
        with Terminal("demo", sample, size=SIZE) as terminal:
            quiet(terminal.see("paused before", "stride"))
            sizes = [quiet(terminal.press(" "), 0.4) for _ in range(15)]
            print(
                f"{sample}: median {statistics.median(sizes) / 1000:.1f} KB a layer; "
                f"{quiet(terminal, 3)} bytes in 3 idle s"
            )
            terminal.press("q").ends()


def latency(folder, calls):
    model = write(folder / "chain.py", CHAIN.format(calls=calls))
    with Terminal(model, "-c", f"until {calls}", size=SIZE) as terminal:
        quiet(terminal.see(f"after {calls} ", f"{calls}  Identity"))
        times = {" ": [], "up": []}
        for key, places in ((" ", range(calls + 1, calls + 31)), ("up", range(calls + 29, calls, -1))):
            for place in places:
                times[key].append(seconds(lambda: terminal.press(key).see(f"│{place}  Identity")))  # noqa: B023
                quiet(terminal, 0.05)
        terminal.press("q").ends()
    return [statistics.median(taken) for taken in times.values()]


def peak_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def huge_tensor(folder):
    with Terminal(write(folder / "huge.py", HUGE), size=SIZE) as terminal:
        quiet(terminal.see("paused before", "stride"))
        pid = registry.alive()[0].pid
        before = peak_bytes(pid)
        idle = seconds(lambda: terminal.press("?").see("esc close"))
        quiet(terminal.press("q"))
        terminal.press(" ").see("after 0 ")
        busy = seconds(lambda: terminal.press("?").see("esc close"))
        terminal.press("q").see("954 MiB", "[0, 0, :, :]").press("2").see("1000 tiles")
        print(f"1 GB tensor: memory grew by {(peak_bytes(pid) - before) / 1e9:.2f} times its size, itself included")
        print(f"1 GB tensor: a key took {busy / idle:.1f} times as long while it was being read")
        terminal.press("q").ends()


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TDEBUG_DIR"] = folder
        start_up()
        traffic()
        for name, few, many in zip(("layer", "cursor"), latency(Path(folder), 100), latency(Path(folder), 100_000)):
            print(
                f"key to paint, {name}: {many / few:.2f} times as long with 100,000 calls "
                f"as with 100 ({few * 1000:.0f} ms)"
            )
        huge_tensor(Path(folder))


if __name__ == "__main__":
    main()
