"""Importing this adds the stand-in accelerator "sim". The first import compiles simdevice.cpp.

It is a model of CUDA, not CUDA: autograd runs on real device threads, but kernels run on the CPU, at once.
Import it before the process's first backward pass, which is when autograd starts those threads.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from contextlib import contextmanager
from pathlib import Path

import torch

SOURCE, TORCH = Path(__file__).with_name("simdevice.cpp"), Path(torch.__file__).parent


def _build():
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {torch.__version__}".encode()).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"tdebug-simdevice-{os.getuid()}-{key}.so")
    if not built.exists():
        part = built.with_suffix(f".{os.getpid()}")
        includes = [f"-I{TORCH}/include", f"-I{TORCH}/include/torch/csrc/api/include"]
        libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        subprocess.run(
            ["g++", "-std=c++20", "-shared", "-fPIC", abi, SOURCE, "-o", part, *includes, *libraries], check=True
        )
        part.rename(built)
    return ctypes.PyDLL(str(built))


_library = _build()
reads, kernels, used, peak, cap, poison, grace, capture = (
    ctypes.c_long.in_dll(_library, f"sim_{name}")
    for name in ("reads", "kernels", "used", "peak", "cap", "poison", "grace", "capture")
)
generators = [torch.Generator().manual_seed(index) for index in range(2)]
rng_writes = []  # The devices whose generator has been set. On CUDA, that reseeds cuDNN's dropout.


def reset():
    cap.value = poison.value = grace.value = capture.value = reads.value = 0
    peak.value = used.value
    rng_writes.clear()


def _index(device):
    return device if isinstance(device, int) else torch.device(device).index or 0


def _synchronize(device=None):
    _library.sim_deliver()
    if poison.value:
        raise RuntimeError("CUDA error: device-side assert triggered")
    if capture.value:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    reads.value += 1


def _set_rng_state(state, device=0):
    rng_writes.append(_index(device))
    generators[_index(device)].set_state(state)


@contextmanager
def _use_device(device):
    yield


torch.utils.rename_privateuse1_backend("sim")
module = types.ModuleType("torch.sim")
module.is_available = module.is_initialized = lambda: True
module.current_device = lambda: 0
module.device_count = lambda: len(generators)
module.device = _use_device
module.synchronize = _synchronize
module.is_current_stream_capturing = lambda: bool(capture.value)
module._is_in_bad_fork = lambda: False
module.manual_seed_all = lambda seed: [each.manual_seed(seed + 1 + n) for n, each in enumerate(generators)]
module.get_rng_state = lambda device=0: generators[_index(device)].get_state()
module.set_rng_state = _set_rng_state
module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch._register_device_module("sim", module)


def _host(tensor):
    """The same memory as a CPU tensor, so that a kernel's own reads are not counted."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _random_fill(name):
    def fill(tensor, *args, generator=None):
        drawn = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return tensor.copy_(getattr(drawn, name)(*args, generator=generators[tensor.device.index]))

    return fill


def _dropout(x, p, train):
    mask = torch.empty_like(x).bernoulli_(1 - p)
    return x * mask / (1 - p), mask.bool()


def _convolution(x, weight, bias, *options):
    return torch.convolution(_host(x), _host(weight), _host(bias), *options).to(x.device)


def _convolution_backward(gradient, x, weight, *options):
    found = torch.ops.aten.convolution_backward(_host(gradient), _host(x), _host(weight), [gradient.shape[1]], *options)
    return tuple(part if part is None else part.to(x.device) for part in found)


def _batch_norm(x, *rest):
    """The fallback would update copies of the running statistics."""
    return tuple(part.to(x.device) for part in torch.native_batch_norm(_host(x), *map(_host, rest)))


def _index_select(table, axis, index):
    """As on a GPU, an index out of range lets the launch return, and fails the device."""
    size, index = table.shape[axis], _host(index)
    rows = _host(table).index_select(axis, index.clamp(0, size - 1)).to(table.device)
    poison.value |= bool(((index < 0) | (index >= size)).any())
    return rows


def _nll_loss(scores, labels, weight, reduction, ignored):
    labels = _host(labels)
    bad = ((labels < 0) | (labels >= scores.shape[-1])) & (labels != ignored)
    found = torch.ops.aten.nll_loss_forward(
        _host(scores), labels.masked_fill(bad, 0), _host(weight), reduction, ignored
    )
    found = tuple(part.to(scores.device) for part in found)
    poison.value |= bool(bad.any())
    return found


_kernels = torch.library.Library("aten", "IMPL")
for _name, _kernel in {
    "uniform_": _random_fill("uniform_"),
    "normal_": _random_fill("normal_"),
    "bernoulli_.float": _random_fill("bernoulli_"),
    "native_dropout": _dropout,
    "convolution_overrideable": _convolution,
    "convolution_backward_overrideable": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "index_select": _index_select,
    "nll_loss_forward": _nll_loss,
}.items():
    _kernels.impl(_name, _kernel, "PrivateUse1")

# Autocast has no rules for this backend. One for `linear` makes it visible in results.
_fallthrough = torch.library.Library("_", "IMPL")
_fallthrough.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return torch.nn.functional.linear(*(tensor if tensor is None else tensor.to(dtype) for tensor in tensors))


_kernels.impl("linear", _autocast_linear, "AutocastPrivateUse1")
