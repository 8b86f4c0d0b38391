"""A generator's state is read again only when it has changed, so every kind of change must be noticed."""

import random

import numpy
import pytest

from tdebug.tensors.generators import RngState

DRAWS = {
    "python": random.random,
    "python's normal, which comes in pairs": lambda: random.gauss(0, 1),
    "numpy": numpy.random.rand,
    "numpy's normal, which comes in pairs": numpy.random.randn,
}


@pytest.fixture(params=[numpy.random.MT19937, numpy.random.PCG64])
def bits(request):
    usual = numpy.random.get_bit_generator()
    numpy.random.set_bit_generator(request.param(0))
    yield
    numpy.random.set_bit_generator(usual)


@pytest.mark.parametrize("name", DRAWS)
def test_each_state_gives_the_number_that_followed_it(name, bits):
    random.seed(0)
    taken = [(RngState(), RngState(), DRAWS[name]()) for _ in range(700)]  # Past the end of the Twister's block.
    for first, second, number in taken[::-1]:
        for state in (first, second):
            state.restore()
            assert DRAWS[name]() == number
