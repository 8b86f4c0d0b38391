"""Forward plus backward as a multiple of the plain run: overhead.py [WORKLOAD...] [--peers PYTHON] [--rounds N].

Each tool runs in its own process, tdebug through its real command with a client attached. They take turns, one step
at a time, so that each ratio compares steps taken moments apart.
"""

import argparse
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = str(Path(__file__).with_name("worker.py"))
RUN = [sys.executable, "-m", "tdebug", "run", "--batch"]
OURS = {
    "tdebug, --watch off, a breakpoint not hit": [*RUN, "--watch=off", "-c", "break Linear if step < 0", "-c", "c"],
    "tdebug, watching": [*RUN, "-c", "c"],
    "tdebug, --record": [*RUN, "--record", "-c", "c"],
}
PEERS = ("detect_anomaly", "underflow_overflow", "nnsight", "torchlens")
WARM_UP = 3


def measure(workload, contenders, rounds):
    """Each contender's times. One that fails has none."""
    times, channels, processes = {name: [] for name in contenders}, {}, []
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := os.path.join(folder, "socket"))
        listener.listen()
        listener.settimeout(1)
        for name, (command, tool) in contenders.items():
            words = [*command, WORKER, workload, tool, path]
            processes.append(subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL))
            while name not in channels and processes[-1].poll() is None:
                try:
                    channels[name] = listener.accept()[0].makefile("rwb", 0)
                except TimeoutError:
                    continue
        order = random.Random(0)
        for _ in range(WARM_UP + rounds):
            for name in order.sample(list(channels), len(channels)):
                channels[name].write(b"!")
                if answer := channels[name].readline():
                    times[name].append(float(answer))
                else:
                    times[name] = []
                    del channels[name]
        for channel in channels.values():
            channel.close()
    for process in processes:
        process.wait()
    return {name: taken[WARM_UP:] for name, taken in times.items()}


def report(workload, times):
    plain = times.pop("plain")
    print(f"{workload}: plain {1000 * statistics.median(plain):.0f} ms; median ratio (quartiles) of {len(plain)} steps")
    for name, taken in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(taken, plain)]) if taken else (None,) * 3
        print(f"  {name:44}" + (f"{middle:6.2f} ({low:.2f} to {high:.2f})" if taken else "failed"), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet", "gpt2", "tiny"])
    parser.add_argument("--peers", metavar="PYTHON", help="time the peers, with a Python that has them installed")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", default="", metavar="TEXT", help="time just the tools with this in their name")
    options = parser.parse_args()
    if options.peers:
        tools = {peer: ([options.peers], peer) for peer in PEERS}
    else:
        tools = {name: (command, "plain") for name, command in OURS.items()}
        tools["not watched at all: a second plain process"] = [sys.executable], "plain"
    contenders = {"plain": ([options.peers or sys.executable], "plain")}
    contenders |= {name: tool for name, tool in tools.items() if options.only in name}
    for workload in options.workloads:
        many = 10 if workload == "tiny" and not options.peers else 1
        report(workload, measure(workload, contenders, options.rounds * many))


if __name__ == "__main__":
    main()
