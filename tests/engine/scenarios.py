"""Code that a debugger can easily disturb. Each function returns a fresh model and its input."""

import copy
import io
import pickle
import threading
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn
from torch.utils import checkpoint

from tests.models import Net, image

SCENARIOS = {}


# These make CPU tensors or modules inside `forward`, or need kernels that the stand-in accelerator lacks.
CPU_ONLY = {
    "writes_through_data_and_numpy",
    "fused_encoder_with_padding",
    "packed_rnn",
    "lazy_modules",
    "modules_made_in_forward",
    "unusual_tensors",
}


def build(name, device):
    """A scenario's model and input, on a device."""
    if device != "cpu" and name in CPU_ONLY:
        pytest.skip("it runs only on the CPU")
    torch.manual_seed(0)
    model, x = SCENARIOS[name]()
    return model.to(device), x.detach().to(device).requires_grad_(x.requires_grad)


def scenario(make):
    SCENARIOS[make.__name__] = make
    return make


class Custom(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.body(self, x)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(8, 4))


def plain():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def rows():
    return torch.randn(6, 4, requires_grad=True)


@scenario
def in_place_dropout_and_batch_norm():
    return Net(), image()


@scenario
def writes_through_views():
    def body(self, x):
        y = self.act(self.first(x))
        y[:, 0].mul_(2)
        y[1] = 0.5
        return self.second(y).transpose(0, 1).add_(1)

    return Custom(body, first=nn.Linear(4, 4), act=nn.LeakyReLU(), second=nn.Linear(4, 4)), torch.randn(2, 3, 4)


@scenario
def writes_through_data_and_numpy():
    def body(self, x):
        self.net[0].weight.data.clamp_(-0.3, 0.3)
        y = x.detach().clone()
        y.numpy()[0] = 7
        return self.net(y)

    return Custom(body, net=plain()), rows()


@scenario
def tied_weights():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    return model, torch.tensor([[1, 2, 8]])


def _checkpointed(**options):
    def body(self, x):
        return self.last(checkpoint.checkpoint(self.net, x * 2, **options))

    return Custom(body, net=mlp(), last=nn.Linear(4, 2)), rows()


@scenario
def checkpoint_reentrant():
    return _checkpointed(use_reentrant=True)


@scenario
def checkpoint_non_reentrant():
    return _checkpointed(use_reentrant=False)


@scenario
def checkpoint_selective():
    context = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def body(self, x):
        return checkpoint.checkpoint(self.net, x, use_reentrant=False, context_fn=context)

    return Custom(body, net=plain()), rows()


def _inside(context):
    def body(self, x):
        with context(x.device.type):
            y = self.net(x)
        return self.last(y.float().clone())

    return Custom(body, net=mlp(), last=nn.Linear(4, 2)), rows()


@scenario
def autocast():
    return _inside(lambda device: torch.autocast(device, torch.bfloat16))


@scenario
def inference_mode():
    return _inside(lambda device: torch.inference_mode())


@scenario
def default_device():
    return _inside(torch.device)


@scenario
def own_function_mode():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is functional.linear else result

    return _inside(lambda device: Doubling())


@scenario
def fused_encoder_with_padding():
    def body(self, x):
        with torch.no_grad():
            y = self.encoder(x, src_key_padding_mask=torch.tensor([[False] * 5, [False, False, True, True, True]]))
        return self.last(y)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return Custom(body, encoder=encoder, last=nn.Linear(8, 2)).eval(), torch.randn(2, 5, 8)


@scenario
def packed_rnn():
    def body(self, x):
        packed, (hidden, _) = self.lstm(rnn.pack_padded_sequence(x, [5, 2, 4], batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed)[0].sum(0) + hidden[-1]

    return Custom(body, lstm=nn.LSTM(4, 3, 2, dropout=0.2)), torch.randn(3, 5, 4)


@scenario
def lazy_modules():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(2)), rows()


@scenario
def parametrized():
    normed = parametrizations.spectral_norm(nn.Linear(4, 4)), parametrizations.weight_norm(nn.Linear(4, 4))
    return nn.Sequential(*normed, nn.utils.spectral_norm(nn.Linear(4, 4))), rows()


@scenario
def function_transforms():
    def body(self, x):
        jacobians = torch.func.vmap(torch.func.jacrev(self.net))(x)
        weights = {name: parameter * 2 for name, parameter in self.net.named_parameters()}
        return jacobians.sum(1) + torch.func.functional_call(self.net, weights, x)

    return Custom(body, net=plain()), rows()


@scenario
def double_backward():
    def body(self, x):
        y = self.net(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y + slope.square()

    return Custom(body, net=plain()), rows()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3, x.sign()

    @staticmethod
    def backward(context, gradient, _):
        return gradient * 3 * context.saved_tensors[0] ** 2


@scenario
def custom_function():
    return Custom(lambda self, x: self.net(Cube.apply(self.net(x))[0]), net=plain()), rows()


@scenario
def compiled_module():
    torch.compiler.reset()
    return Custom(
        lambda self, x: self.net(x) + x, net=torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    ), rows()


@scenario
def compiled_function_with_a_graph_break():
    torch.compiler.reset()

    @torch.compile(backend="aot_eager")
    def inner(net, x):
        y = net(x).prod(0)
        return net(x) * y if y.sum().item() < 1e9 else x

    return Custom(lambda self, x: inner(self.net, x).sin(), net=plain()), rows()


@scenario
def scripted():
    return Custom(lambda self, x: self.net(x).sin(), net=torch.jit.script(mlp())), rows()


@scenario
def scripted_and_traced_while_running():
    def body(self, x):
        with torch.jit.optimized_execution(False):  # Or two plain runs would differ, as the second is optimised.
            return torch.jit.trace(self.net, x, check_trace=False)(x) + torch.jit.script(self.net)(x)

    return Custom(body, net=plain()), rows()


@scenario
def exported_while_running():
    def body(self, x):
        programs = [torch.export.export(self.net, (x.detach(),), strict=strict) for strict in (False, True)]
        return sum(program.module()(x) for program in programs)

    return Custom(body, net=plain()), rows()


@scenario
def copied_and_pickled_while_running():
    def body(self, x):
        y = self.net(x)
        torch.save(self.net, io.BytesIO())
        return copy.deepcopy(self.net)(y) + pickle.loads(pickle.dumps(self.net))(y)

    return Custom(body, net=mlp()), rows()


@scenario
def threads():
    def body(self, x):
        results = []
        worker = threading.Thread(target=lambda: results.append(self.net(x)))
        worker.start()
        worker.join()
        return self.last(results[0])

    return Custom(body, net=mlp(), last=nn.Linear(4, 2)), rows()


@scenario
def modules_made_in_forward():
    return Custom(lambda self, x: nn.Sequential(nn.Linear(4, 4), nn.GELU())(self.net(x)), net=plain()), rows()


@scenario
def a_caught_exception():
    def body(self, x):
        try:
            return self.net(x[:, :3])
        except RuntimeError:
            return self.net(x)

    return Custom(body, net=mlp()), rows()


@scenario
def the_users_hooks():
    model = plain()
    model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model[0].register_forward_hook(lambda module, args, out: out + 1)
    model[1].register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0] * 3,))
    model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model, rows()


@scenario
def unusual_tensors():
    def body(self, x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sparse = self.same(torch.eye(6).to_sparse())
            self.same(torch.nested.nested_tensor([x[:2].detach(), x[:3].detach()], layout=torch.jagged))
            self.same(torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8))
        self.same((torch.empty(0, 3), torch.empty(2, device="meta"), x.detach().to(torch.float8_e4m3fn)))
        spectrum = self.same(torch.fft.rfft(torch.sparse.mm(sparse, self.net(x))).conj())
        return spectrum.imag + self.table(torch.tensor([1]))

    return Custom(body, net=plain(), same=nn.Identity(), table=nn.Embedding(3, 3, sparse=True)), rows()
