"""A step as a multiple of the plain run: overhead.py [WORKLOAD...] [--record | --peers PYTHON] [--rounds N].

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
WATCHING = {
    "tdebug, --watch off, a breakpoint not hit": [*RUN, "--watch=off", "-c", "break Linear if step < 0", "-c", "c"],
    "tdebug, watching": [*RUN, "-c", "c"],
}
RECORDING = {"tdebug, --record": [*RUN, "--record", "-c", "c"]}
PEERS = ("detect_anomaly", "underflow_overflow", "nnsight", "torchlens")
WARM_UP = 3
EXAMINED_UPDATES = 32  # tdebug looks at each of the first steps closely.


def measure(workload, contenders, warm_up, rounds):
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
        for _ in range(warm_up + rounds):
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
    return {name: taken[warm_up:] for name, taken in times.items()}


def report(workload, times):
    plain = times.pop("plain")
    print(f"{workload}: plain {1000 * statistics.median(plain):.4g} ms; median (quartiles) of {len(plain)} turns")
    for name, taken in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(taken, plain)]) if taken else (None,) * 3
        whole = sum(taken) / sum(plain)
        print(
            f"  {name:44}" + (f"{middle:6.2f} ({low:.2f} to {high:.2f}), in all {whole:.2f}" if taken else "failed"),
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--record", action="store_true", help="time recording, with no optimizer")
    parser.add_argument("--peers", metavar="PYTHON", help="time the peers, with a Python that has them installed")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    trains, python = not (options.record or options.peers), [options.peers or sys.executable]
    step = "training" if trains else "plain"
    tools = {name: (command, step) for name, command in (WATCHING if trains else RECORDING).items()}
    tools = {peer: (python, peer) for peer in PEERS} if options.peers else tools
    contenders = {"plain": (python, step), "the control: a second plain process": (python, step), **tools}
    for workload in options.workloads or ["resnet", "gpt2", "tiny", *["mlp", "rl"] * trains]:
        many = 10 if workload == "tiny" and options.record else 1
        warm_up = EXAMINED_UPDATES if not options.peers and workload in ("resnet", "gpt2") else WARM_UP
        report(workload, measure(workload, contenders, warm_up, options.rounds * many))


if __name__ == "__main__":
    main()
