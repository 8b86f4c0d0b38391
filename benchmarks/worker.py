"""Times one forward and backward pass each time that it is asked: worker.py WORKLOAD TOOL SOCKET."""

import socket
import sys
import time

import torch
from workloads import WORKLOADS, loss_of


def plain(model, x):
    return lambda: loss_of(model(x)).backward()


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
    step = globals()[tool](model, x)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        while connection.recv(1):
            model.zero_grad()
            start = time.perf_counter()
            step()
            connection.sendall(f"{time.perf_counter() - start}\n".encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
