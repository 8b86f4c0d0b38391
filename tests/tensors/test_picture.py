import math

import pytest
import torch

from tdebug.protocol.requests import ReadPicture
from tdebug.protocol.tensors import Axes
from tdebug.tensors import picture as pictures
from tdebug.tensors.picture import picture


def pixels(tile):
    return [value for row in tile.rows for value in row]


@pytest.mark.parametrize("chunk", [97, 1 << 19])
@pytest.mark.parametrize("shape", [(301, 203), (2, 5000), (5000, 2), (9000,)])
def test_downsampling_hides_no_spike_and_no_nan(monkeypatch, shape, chunk):
    monkeypatch.setattr(pictures, "CHUNK", chunk)
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    tensor.view(-1)[[7, tensor.numel() // 2, tensor.numel() - 3]] = torch.tensor([50, torch.nan, -70])
    (tile,) = picture(tensor, "", ReadPicture(0, 20, 6)).tiles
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
        ((2, 3, 16, 16), "image", "rgb", Axes(1, 2, 3)), ((2, 16, 16, 3), "image", "rgb", Axes(3, 1, 2)),
        ((2, 3, 16, 16), "", "heat", Axes(1, 2, 3)), ((2, 9, 32), "", "heat", Axes(None, 1, 2)),
        ((2, 4, 99), "signal", "line", Axes(1, None, 2)), ((8, 4, 3, 3), "kernel", "heat", Axes(0, 2, 3)),
        ((2, 64, 1, 1), "", "heat", Axes(None, 0, 1)), ((1, 50), "", "line", Axes(None, None, 1)),
    ],
)  # fmt: skip
def test_default_axes(shape, hint, style, axes):
    found = picture(torch.rand(shape), hint, ReadPicture(0, 60, 20))
    assert (found.style, found.axes) == (style, axes)


def test_axes_can_be_overridden():
    tensor = torch.rand(3, 4, 5, 6)
    found = picture(tensor, "", ReadPicture(0, 60, 20, Axes(3, 2, 0), [0, 2, 0, 0], channel=4))
    assert found.tiles[0].rows == tensor[:, 2, :, 4].T.tolist()
