"""Times one turn each time that it is asked: worker.py WORKLOAD TOOL SOCKET."""

import socket
import sys
import time

import torch
from workloads import WORKLOADS, Agent, loss_of

# A turn of a small model is many steps, so that it takes in the work that tdebug does only at some of them.
STEPS = {"tiny": 16, "mlp": 256}


def plain(model, x):
    return lambda: loss_of(model(x)).backward()


def training(model, x):
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def rollout_and_updates():
        """As PPO does: 128 steps of environments that cost next to nothing, then 16 updates."""
        state, taken = x, []
        for _ in range(128):
            with torch.no_grad():
                action, log_probability, _ = model.act(state)
            taken.append((state, action, log_probability))
            state = 0.9 * state + action[:, None] - 0.5
        states, actions, old = map(torch.cat, zip(*taken))
        for rows in torch.cat([torch.randperm(512) for _ in range(4)]).split(128):
            _, new, values = model.act(states[rows], actions[rows])
            returns = states[rows, 0]
            gain = (new - old[rows]).exp().clamp(0.8, 1.2) * returns
            update((values - returns).square().mean() - gain.mean())

    return rollout_and_updates if isinstance(model, Agent) else lambda: update(loss_of(model(x)))


def detect_anomaly(model, x):
    torch.set_anomaly_enabled(True)
    return plain(model, x)


def underflow_overflow(model, x):
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    return plain(model, x)


def nnsight(model, x):
    """Every leaf's output and its gradient, saved."""
    import nnsight

    order = {}
    leaves = [(name, module) for name, module in model.named_modules() if not list(module.children())]
    handles = [module.register_forward_hook(lambda *_, name=name: order.setdefault(name)) for name, module in leaves]
    model(x)
    for handle in handles:
        handle.remove()
    wrapped = nnsight.NNsight(model)
    envoys = [wrapped.get(name) for name in order]

    def step():
        kept = []
        with wrapped.trace(x):
            outputs = [envoy.output for envoy in envoys]
            for output in outputs:
                kept.append(output.detach().clone())
                output.register_hook(lambda gradient: kept.append(gradient.clone()))
            loss_of(wrapped.output).backward()
        assert len(kept) == 2 * len(envoys)

    return step


def torchlens(model, x):
    """Every op and its gradient."""
    import torchlens

    def step():
        trace = torchlens.trace(
            model, x, capture=torchlens.options.CaptureOptions(save_grads=True, backward_ready=True)
        )
        trace.log_backward(loss_of(trace[trace.output_layers[0]].out))
        trace.cleanup()

    return step


def main(workload, tool, path):
    torch.manual_seed(0)
    model, x = WORKLOADS[workload]()
    step, steps = globals()[tool](model, x), STEPS.get(workload, 1) if tool == "training" else 1
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        while connection.recv(1):
            if tool != "training":
                model.zero_grad()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            connection.sendall(f"{(time.perf_counter() - start) / steps}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
