"""Every figure against NumPy in float64."""

import math
import statistics as exact

import numpy
import pytest
import torch
from torch import nn

from tdebug.protocol.options import Refusal
from tdebug.tensors import devices, histogram, layout, statistics, window
from tdebug.tensors.layout import elements, layout_of

pytestmark = pytest.mark.filterwarnings("ignore")
DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "uint16",
    "uint32",
    "bool",
    "complex64",
]
VIEWS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "sliced": lambda t: t[1:, ::2, 3:],
    "expanded": lambda t: t[:, :1].expand(-1, 9, -1),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "CHUNK", 50)
    monkeypatch.setattr(statistics, "DEVICE_CHUNK", 150)
    monkeypatch.setattr(statistics, "QUICK_CHUNK", 70)


def sample(dtype):
    values = torch.randn(5, 7, 11, generator=torch.Generator().manual_seed(0), dtype=torch.complex64) * 20
    values[0, 0] = 0
    dtype = getattr(torch, dtype)
    return values if dtype.is_complex else (values.real if dtype.is_signed else values.real.abs().floor()).to(dtype)


def as_numpy(tensor):
    return numpy.abs(tensor.to(torch.complex128).numpy()) if tensor.is_complex() else tensor.double().numpy()


def assert_figures(stats, values, tolerance=1e-10):
    finite = values[numpy.isfinite(values)]
    assert (stats.nan, stats.inf, stats.zeros) == (
        numpy.isnan(values).sum(),
        numpy.isinf(values).sum(),
        (values == 0).sum(),
    )
    wanted = finite.min(), finite.max(), finite.mean(), finite.std(ddof=1), numpy.linalg.norm(finite)
    assert (stats.min, stats.max, stats.mean, stats.std, stats.norm) == pytest.approx(wanted, rel=tolerance)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_figures(dtype, view, device):
    if device == "mps" and dtype in ("float64", "float8_e4m3fn", "float8_e5m2"):
        pytest.skip("MPS has no such dtype")
    tensor = VIEWS[view](sample(dtype).to(device))
    values, stats = as_numpy(tensor.cpu()), statistics.summarize(tensor)
    assert_figures(stats, values, 1e-5 if device == "mps" else 1e-10)
    assert_figures(statistics.quick_summary(tensor), values, 1e-5)
    assert layout_of(tensor).contiguous == tensor.is_contiguous()
    assert statistics.locate(tensor, stats, "max") == list(numpy.unravel_index(values.argmax(), values.shape))
    counted = histogram.histogram(tensor, stats, 7)
    assert sum(counted.counts) + counted.others == values.size
    if counted.values:
        assert counted.counts == [(values == value).sum() for value in counted.values]
    elif dtype in ("float64", "float32", "complex64"):
        assert counted.counts == numpy.histogram(values, 7)[0].tolist()
    assert len(window.window(tensor, [1, 1, 1], 2, 0, 3, 2).cells) == 3


@pytest.mark.parametrize("make", [torch.relu, lambda x: x * 1e-4 + 5e-5, lambda x: x + 100, torch.log])
def test_quick_figures_keep_their_digits_at_the_real_chunk_sizes(monkeypatch, make):
    monkeypatch.undo()
    tensor = make(torch.randn(2 * statistics.QUICK_CHUNK + 12345, generator=torch.Generator().manual_seed(0)))
    assert_figures(statistics.quick_summary(tensor), as_numpy(tensor), 5e-6)


def test_nan_and_inf_are_counted_apart(device):
    tensor = sample("float32")
    tensor[1, 2, 3], tensor[4, 0, :5], tensor[2] = torch.nan, -torch.inf, torch.inf
    stats = statistics.summarize(tensor.to(device))
    assert_figures(stats, as_numpy(tensor), 1e-5)
    assert_figures(statistics.quick_summary(tensor), as_numpy(tensor), 1e-5)
    assert statistics.locate(tensor.to(device), stats, "nan") == [1, 2, 3]
    assert statistics.summarize(torch.full((3,), torch.nan, device=device)).min is None


@pytest.mark.parametrize("dtype", ["float32", "int32", "complex64"])
def test_a_device_with_no_float64(accelerator, monkeypatch, dtype):
    monkeypatch.setattr(devices, "widest_float", lambda device: torch.float32)
    tensor = sample(dtype) + (2**30 if dtype == "int32" else 0)
    assert_figures(statistics.summarize(tensor.to(accelerator)), as_numpy(tensor), 1e-5)


@pytest.mark.parametrize(("dtype", "waits"), [("float32", 1), ("int64", 2)])
def test_the_waits_for_a_device_do_not_grow_with_the_tensor(sim, dtype, waits):
    tensor = sample(dtype).repeat(10, 1, 1).to("sim")
    statistics.summarize(tensor)
    assert sim.reads.value == waits


def test_a_full_device_is_read_from_the_host(sim):
    tensor = sample("float32").to("sim")
    sim.cap.value = sim.used.value
    assert_figures(statistics.summarize(tensor), as_numpy(sample("float32")))


@pytest.mark.parametrize(
    "numbers", [[2**53 + 1, 2**53 + 3], [-(2**63), 2**63 - 1, 0], [-(2**62) - n for n in range(300)]]
)
def test_large_integers_keep_their_differences(numbers, device):
    stats = statistics.summarize(torch.tensor(numbers, device=device))
    assert (stats.min, stats.max, stats.zeros) == (min(numbers), max(numbers), numbers.count(0))
    assert stats.std == pytest.approx(exact.stdev(numbers)) and stats.norm == pytest.approx(math.hypot(*numbers))


def test_extreme_magnitudes():
    offset = 1e9 + torch.arange(200, dtype=torch.float64) / 100
    assert statistics.summarize(offset).std == pytest.approx(offset.numpy().std(ddof=1), rel=1e-6)
    huge = torch.tensor([1e308, -1e308, 0], dtype=torch.float64)
    stats = statistics.summarize(huge)
    assert stats.std == pytest.approx(1e308) and histogram.histogram(huge, stats, 3).counts == [1, 1, 1]
    assert statistics.summarize(torch.tensor([2**62 + 1, 0])).max == 2**62 + 1


def test_half_precision_headroom():
    tensor = torch.tensor([0, 1e-6, 1e-3, 60000], dtype=torch.float16)
    counted = histogram.histogram(tensor, statistics.summarize(tensor), 4)
    assert (counted.subnormal, counted.limits) == (1, (2**-14, 65504))


def test_other_layouts_give_their_dense_figures():
    dense = sample("float32")[0].relu()
    nested = [dense[:2], dense[2:]]
    for tensor in (
        dense.to_sparse(),
        dense.to_sparse_csr(),
        dense.to_mkldnn(),
        torch.nested.nested_tensor(nested),
        torch.nested.nested_tensor(nested, layout=torch.jagged),
    ):
        assert layout_of(tensor).kind
        assert_figures(statistics.summarize(*elements(tensor)), as_numpy(dense))
    quantized = torch.quantize_per_tensor(dense, 0.5, 3, torch.qint8)
    assert_figures(statistics.summarize(*elements(quantized)), as_numpy(quantized.dequantize()))


def test_what_cannot_be_read_says_why():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor, reason in (
        (torch.empty(2, device="meta"), "meta"),
        (nn.UninitializedParameter(), "lazy"),
        (freed, "freed"),
    ):
        with pytest.raises(Refusal, match=reason):
            elements(tensor)
    assert statistics.summarize(torch.empty(0, 3)).mean is None
    assert (statistics.summarize(torch.tensor(2.5)).std, window.preview(torch.tensor(2.5))) == (None, "2.5000")


def test_a_window_and_a_preview_show_the_right_elements():
    tensor = torch.arange(120).reshape(2, 3, 4, 5)
    cells = window.window(tensor, [1, 1, 2, 3], 3, 1, 9, 9).cells
    assert cells == [[str(tensor[1, j, 2, i].item()) for j in (1, 2)] for i in (3, 4)]
    for shape in [(120,), (2, 3, 4, 5), (60, 2), (2, 60), (40, 3, 1)]:
        assert window.preview(tensor.reshape(shape)) == "[0, 1, 2, 3, 4, 5, 6, 7, ...]"


def test_channels_last():
    found = layout_of(torch.empty(2, 3, 4, 5).to(memory_format=torch.channels_last))
    assert found.channels_last and not found.contiguous


def test_the_ends_of_uint64_are_exact():
    tensor = torch.from_numpy(numpy.array([2**63 + 7, 2**64 - 1, 2**63 + 5], dtype=numpy.uint64))
    stats = statistics.summarize(tensor)
    assert (stats.min, stats.max) == (2**63 + 5, 2**64 - 1)
    assert statistics.summarize(tensor[::2]).std == pytest.approx(2**0.5)
    assert [statistics.locate(tensor, stats, end) for end in ("min", "max")] == [[2], [1]]


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[:, ::2], lambda x: x[:1].expand(2000, -1)])
def test_the_norms_of_large_and_small_tensors_together(view, device):
    torch.manual_seed(0)
    tensors = [view(torch.randn(2000, 1100).to(device) + 3), torch.randn(5).to(device)]
    norms = statistics.Norms(enumerate(tensors))
    expected = [numpy.linalg.norm(tensor.cpu().double().numpy()) for tensor in tensors]
    is_quick = device == "cpu" and layout.in_memory_order(tensors[0]).is_contiguous()
    found = norms.by_key(devices.read_numbers(norms.scalars()))
    assert list(found.values()) == pytest.approx(expected, rel=1e-5 if is_quick else 5e-3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_spoils_the_norm_of_a_large_tensor(bad):
    tensor = torch.ones(2 * statistics.QUICK_CHUNK + 1)
    tensor[-1] = bad
    assert str(statistics.norms_by_device([tensor])[0].item()) == str(abs(bad))
