"""Torch's private names still do what we rely on. The promise's matrix covers the rest in use."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tdebug.tensors import internals


class Counting(TorchFunctionMode):
    seen = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += func is torch.mm
        return func(*args, **(kwargs or {}))


def test_quiet_hides_work_from_everything():
    x = torch.ones(2, 2, requires_grad=True)
    with Counting() as mode, FlopCounterMode(display=False) as flops, torch.autocast("cpu"):
        with internals.Quiet():
            product = torch.mm(x, x)
        assert (mode.seen, flops.get_total_flops(), product.dtype, product.requires_grad) == (
            0,
            0,
            torch.float32,
            False,
        )
        assert torch.mm(x, x).dtype == torch.bfloat16 and mode.seen == 1 and flops.get_total_flops()


def test_our_mode_goes_under_the_users():
    ours, theirs = Counting(), Counting()
    with torch.device("cpu"), theirs:
        internals.place_mode(ours, True)
    torch.mm(torch.ones(1, 1), torch.ones(1, 1))
    assert internals.swap_modes([]) == [ours] and (ours.seen, theirs.seen) == (1, 0)


def test_nodes_and_versions():
    x = torch.ones(2, 3, requires_grad=True)
    number = internals.next_sequence_number()
    y, inside = x.exp(), []
    assert (internals.sequence_number(y.grad_fn), internals.output_shape(y.grad_fn)) == (number, (2, 3))
    assert internals.view_base(y[0]) is y and internals.version(y.clone().add_(1)) == 1
    y.register_hook(lambda gradient: inside.append((internals.in_backward(), internals.running_node())))
    y.sum().backward()
    assert inside == [(True, y.grad_fn)] and not internals.in_backward() and internals.tensor_hooks(y)
    with torch.inference_mode():
        assert internals.version(torch.ones(1)) == -1


def test_hooks_see_keywords_and_are_removed():
    seen = []
    before = lambda module, args: seen.append(internals.call_keywords(internals.current_frame(1)))  # noqa: E731
    remove = internals.add_global_hooks(before, lambda *arguments: None)
    nn.Identity()(input=3)
    remove()
    nn.Identity()(input=4)
    assert seen == [{"input": 3}]


def test_transforms_tracing_and_optimizers_are_noticed():
    seen = []
    torch.func.vmap(lambda x: seen.append((internals.is_wrapped(x), bool(internals.active_transform()))) or x)(
        torch.ones(2)
    )
    assert seen == [(True, True)] and not internals.is_tracing()
    torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert internals.an_optimizer_exists() and internals.is_compiled(torch.compile(nn.ReLU()))
