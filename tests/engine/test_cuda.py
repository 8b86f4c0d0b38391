import warnings

import pytest
import torch

from tests.models import Net, image, square

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_stepping_on_a_gpu_changes_no_bit_and_keeps_copies_off_it(debug):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        reference = Net().cuda()
        output = reference(image().cuda())
        square(output).backward()
        model = Net().cuda()
        run = debug(model, image().cuda(), loss_fn=square)
        while run("layer")["stop"]["phase"] != "done":  # In backward this pauses autograd's own thread.
            run("info", "map", "hist", "print torch.rand(2, device='cuda')")
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), reference.parameters()))
    tensor = run("info out")["tensor"]
    assert tensor["device"] == "cuda:0" and tensor["std"] == pytest.approx(output.double().std().item())
    assert all(value.copy.is_cpu for call in run.session.recording.calls.values() for value in call.outputs())


def test_watching_does_not_wait_for_the_gpu_at_each_module(train):
    def waits(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers))).cuda()
        x = torch.ones(2, 4, device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            train(lambda: model(x).sum().backward(), pause=False).close()
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(50) <= waits(2)
