"""Copies of training state in host memory."""

import torch

from tdebug.engine.capture import host_tensor
from tdebug.engine.capture.host_tensor import host_copy


def test_state_comes_back_as_it_was(device, monkeypatch):
    monkeypatch.setattr(host_tensor, "GATHERED_BYTES", 100)
    torch.manual_seed(0)
    originals = [
        *(torch.randn(size) for size in (3, 20, 7, 200, 0, ())),
        torch.randn(3, 4).t(),
        torch.randn(2, 3, 1, 1).as_strided((2, 3, 1, 1), (3, 1, 3, 3)),  # Channels last, and also contiguous.
        torch.randn(5).half(),
        torch.arange(4),
    ]
    tensors = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t) for t in originals]
    kept = host_copy({"tensors": tensors, "count": 3})
    for tensor in tensors:
        tensor.zero_()
    assert kept["count"] == 3
    for copy, original in zip(kept["tensors"], originals, strict=True):
        fresh = copy.fresh()
        assert (fresh.device, fresh.dtype, fresh.stride()) == (tensors[0].device, original.dtype, original.stride())
        assert fresh.cpu().equal(original)


def test_small_tensors_share_transfers_of_a_bounded_size(accelerator):
    copies = host_copy([torch.ones(1 << 14).to(accelerator) for _ in range(40)])
    transfers = {id(copy.transfer): copy.transfer.tensor.nbytes for copy in copies}
    assert list(transfers.values()) == [1 << 20, 1 << 20, 1 << 19]


def test_a_full_device_is_still_copied(sim):
    tensors = [torch.full((1 << 14,), float(number)).to("sim") for number in range(4)]
    sim.cap.value = sim.used.value + 1024
    assert [copy.read().unique().tolist() for copy in host_copy(tensors)] == [[0], [1], [2], [3]]
