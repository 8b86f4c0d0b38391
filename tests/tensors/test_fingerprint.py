import random

import pytest
import torch

from tdebug.tensors.fingerprint import FOLD, digest, fingerprint

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex64]


def of(*tensors):
    return digest([float(each) for each in fingerprint(tensors)])


@pytest.mark.parametrize("size", [1, 7, FOLD, FOLD + 1, 3 * FOLD + 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_one_bit_shows_and_the_device_does_not(device, dtype, size):
    tensor, chance = (torch.rand(size) * 100).to(dtype), random.Random(size)
    before = tensor.clone()
    plain, raw = of(tensor), tensor.view(torch.uint8)
    assert of(tensor.to(device)) == plain and tensor.equal(before)
    for place in (0, len(raw) - 1, *(chance.randrange(len(raw)) for _ in range(6))):
        raw[place] ^= (bit := 1 << chance.randrange(8))
        assert of(tensor) != plain
        raw[place] ^= bit


@pytest.mark.parametrize("shape", [(8, 8), (512, 512)])
def test_what_a_sum_would_miss_shows(shape):
    tensor = torch.rand(shape) + 1
    rounded, negated = tensor.clone(), tensor.clone()
    rounded.view(torch.int32)[0, :2] += torch.tensor([1, -1], dtype=torch.int32)
    negated[0, :2] *= -1
    others = [rounded, negated, tensor.T, tensor.roll(1, 0), tensor.roll(1, 1)]
    assert len({of(each) for each in [tensor, *others]}) == 6
    assert of(tensor, rounded) != of(rounded, tensor)


def test_one_hot_labels_do_not_collide():
    assert len({of(row) for row in torch.eye(2000)}) == 2000


def test_the_layout_in_memory_does_not_show():
    tensor = torch.randn(2, 3, 4, 5)
    assert of(tensor.to(memory_format=torch.channels_last)) == of(tensor, torch.empty(0)) == of(tensor)
    assert of(tensor[0, 0, :, 1]) == of(tensor[0, 0, :, 1].clone())
    assert of(tensor[0, 0, 0, 1].expand(3)) == of(tensor[0, 0, 0, 1].repeat(3))
    assert of(tensor > 0) != of(tensor < 0)
