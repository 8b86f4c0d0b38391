"""In a grid, each feature map has its own scale."""

import pytest
import torch
from torch.nn import functional

from tdebug.protocol.requests import ReadPicture
from tdebug.render import pictures
from tdebug.render.text import TerminalStyle
from tdebug.tensors.picture import picture


@pytest.mark.parametrize("side", [33, 56, 112, 130])
def test_a_pixel_is_its_block_s_mean_and_the_range_is_the_channel_s(device, side):
    maps = torch.randn(1, 40, side, side)
    shown = picture(maps.to(device), "", ReadPicture(0, 64, 26, shared=False))
    assert shown.own_scales and shown.reduced and len(shown.tiles) > 1
    for tile in shown.tiles:
        plane = maps[0, tile.channel]
        torch.testing.assert_close(
            torch.tensor(tile.rows), functional.avg_pool2d(plane[None], shown.block, ceil_mode=True)[0]
        )
        assert tile.ends == (plane.min().item(), plane.max().item()) and not tile.spikes


def test_a_faint_channel_is_drawn_like_a_strong_one_and_no_spike_or_nan_is_averaged_away():
    maps = torch.linspace(0, 1, 112).expand(1, 40, 112, 112).clone()
    maps[0, 1] *= 2**-12
    maps[0, 2, 50, 50], maps[0, 3, 9, 9] = 30, torch.nan
    shown = picture(maps, "", ReadPicture(0, 100, 26, half_blocks=False, shared=False))
    lines = [line.plain for line in pictures.draw(shown, TerminalStyle(ascii=True))]
    width = shown.size[0] + 1
    tiles = ["".join(line[n * width : (n + 1) * width] for line in lines[1 : 1 + shown.size[1] // 2]) for n in range(4)]
    assert tiles[0] == tiles[1] and "#" in tiles[1]
    assert ["!" in tile for tile in tiles] == [False, False, True, False] and "N" in tiles[3]


@pytest.mark.parametrize(("shape", "tiles"), [((1, 64, 8, 8), 1), ((1, 64, 30, 40), 1), ((1, 14, 14, 96), 3)])
def test_channels_are_last_only_where_the_sizes_agree(shape, tiles):
    roles = "batch", "position", "position", "channel"
    assert picture(torch.randn(shape), "", ReadPicture(0, 64, 26), roles).axes.tile == tiles
