import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tdebug.protocol.requests import ReadPicture
from tdebug.protocol.tensors import Axes
from tdebug.tensors import picture as pictures
from tdebug.tensors.picture import picture


def pixels(tile):
    return [value for row in tile.rows for value in row]


@pytest.mark.parametrize("chunk", [97, 1 << 19])
@pytest.mark.parametrize("shape", [(301, 203), (2, 5000), (5000, 2), (9000,)])
def test_downsampling_hides_no_spike_and_no_nan(monkeypatch, device, shape, chunk):
    monkeypatch.setattr(pictures, "CHUNK", chunk)
    monkeypatch.setattr(pictures, "TRANSFER_CHUNK", 8 * chunk)
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    tensor.view(-1)[[7, tensor.numel() // 2, tensor.numel() - 3]] = torch.tensor([50, torch.nan, -70])
    (tile,) = picture(tensor.to(device), "", ReadPicture(0, 20, 6)).tiles
    assert 50 in pixels(tile) and -70 in pixels(tile) and any(map(math.isnan, pixels(tile)))
    if tile.sources:
        torch.testing.assert_close(tensor.view(-1)[torch.tensor(tile.sources)], torch.tensor(tile.rows), equal_nan=True)


@pytest.mark.parametrize("level", [100.0, -100.0])
def test_downsampling_hides_no_dip_towards_zero(level):
    tensor = level + torch.rand(90, 90, generator=torch.Generator().manual_seed(0))
    tensor[40, 7], tensor[3, 80] = 1, 3 * level
    (tile,) = picture(tensor, "", ReadPicture(0, 20, 6)).tiles
    assert 1 in pixels(tile) and 3 * level in pixels(tile)


def test_channels_are_paged_sorted_and_marked():
    tensor = torch.ones(2, 100, 8, 8) * torch.arange(100).view(-1, 1, 1)
    first = picture(tensor, "", ReadPicture(0, 40, 12))
    assert first.dead == 1 and [tile.dead for tile in first.tiles[:2]] == [True, False]
    pages = [picture(tensor, "", ReadPicture(0, 40, 12, page=n, by_energy=True)).order for n in range(first.pages)]
    assert sum(pages, []) == list(range(99, -1, -1))


@pytest.mark.parametrize(
    ("shape", "hint", "style", "axes"),
    [
        ((2, 3, 16, 16), "image", "rgb", Axes(1, 2, 3)),
        ((2, 16, 16, 3), "image", "rgb", Axes(3, 1, 2)),
        ((2, 3, 16, 16), "", "heat", Axes(1, 2, 3)),
        ((2, 9, 32), "", "heat", Axes(None, 1, 2)),
        ((2, 4, 99), "signal", "line", Axes(1, None, 2)),
        ((8, 4, 3, 3), "kernel", "heat", Axes(0, 2, 3)),
        ((2, 64, 1, 1), "", "heat", Axes(None, 0, 1)),
        ((1, 50), "", "line", Axes(None, None, 1)),
    ],
)
def test_default_axes(shape, hint, style, axes):
    found = picture(torch.rand(shape), hint, ReadPicture(0, 60, 20))
    assert (found.style, found.axes) == (style, axes)


def test_axes_can_be_overridden():
    tensor = torch.rand(3, 4, 5, 6)
    found = picture(tensor, "", ReadPicture(0, 60, 20, Axes(3, 2, 0), [0, 2, 0, 0], channel=4))
    assert found.tiles[0].rows == tensor[:, 2, :, 4].T.tolist()


@pytest.mark.parametrize("chunk", [5, 200, 1 << 19])
@pytest.mark.parametrize("half_blocks", [True, False])
@pytest.mark.parametrize("shape", [(14, 14), (37, 41), (100, 7), (3, 333)])
def test_each_pixel_is_the_extreme_of_its_own_block(monkeypatch, shape, half_blocks, chunk):
    monkeypatch.setattr(pictures, "CHUNK", chunk)
    tensor = torch.randn(shape[::-1], dtype=torch.float64).T * (torch.rand(shape) < 0.3)
    found = picture(tensor, "", ReadPicture(0, 11, 5, half_blocks=half_blocks))
    (tile,), (down, across) = found.tiles, found.block
    blocks = [band.split(across, 1) for band in tensor.split(down)]
    assert tile.rows == [[max(block.flatten().tolist(), key=abs) for block in band] for band in blocks]
    assert tensor.flatten()[torch.tensor(tile.sources)].tolist() == tile.rows
    assert found.size[0] <= 11 and found.size[0] % len(tile.rows[0]) == 0
    assert found.size[1] <= 10 and found.size[1] % (len(tile.rows) * (1 if half_blocks else 2)) == 0


@pytest.mark.parametrize("half_blocks", [True, False])
@pytest.mark.parametrize("heads", [1, 12])
@pytest.mark.parametrize("length", [14, 24, 33, 100, 257])
def test_a_diagonal_stays_thin_and_causal_attention_sees_no_future(length, heads, half_blocks):
    request = ReadPicture(0, 63, 27, half_blocks=half_blocks)
    for make in (torch.eye, lambda side: torch.ones(side, side).tril()):
        found = picture(make(length).expand(1, heads, length, length), "", request)
        assert found.reduced == (length > 32) or heads == 1
        assert [tile.rows for tile in found.tiles] == [make(len(found.tiles[0].rows)).tolist()] * len(found.order)


def test_a_photograph_is_averaged_by_whole_blocks():
    image = torch.rand(1, 3, 25, 31)
    found = picture(image, "image", ReadPicture(0, 12, 6))
    expected = [[float(block.mean()) for block in band.split(3, 1)] for band in image[0, 2].split(3)]
    torch.testing.assert_close(found.tiles[2].rows, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("transfer", [50, 400, 1 << 24])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
def test_an_accelerator_gives_the_same_picture_and_does_no_arithmetic(monkeypatch, accelerator, dtype, transfer):
    made = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            made.extend(op for each in tree_leaves(result) if not op.is_view and not getattr(each, "is_cpu", True))
            return result

    tensor, request = (torch.randn(1, 40, 9, 9) * 5).to(dtype), ReadPicture(0, 40, 20, by_energy=True)
    expected, moved = picture(tensor, "", request), tensor.to(accelerator)
    monkeypatch.setattr(pictures, "TRANSFER_CHUNK", transfer)
    with Allocations():
        assert picture(moved, "", request) == expected
    assert made == []


@pytest.mark.parametrize("shape", [(1, 512, 7, 7), (1, 32, 256, 256), (2000, 2000), (1 << 21,)])
def test_a_picture_waits_for_the_device_at_most_twice(sim, shape):
    tensor = torch.randn(shape).to("sim")
    sim.reset()
    picture(tensor, "", ReadPicture(0, 120, 40, by_energy=True))
    assert 1 <= sim.reads.value <= 2
