"""Following axes, and the faults that it finds: wrong-axis and scrambled-reshape."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tdebug.diagnosis.analysis.roles import Factor, regroup
from tests.diagnosis.programs import check, named, net


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_a_reshapes_labels_say_where_each_element_came_from(sizes, data):
    shape, rest = [], math.prod(sizes)
    while rest > 1 and len(shape) < 3:
        shape.append(data.draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
        rest //= shape[-1]
    shape = (*shape, rest)
    labels = regroup([Factor(origin, size) for origin, size in enumerate(sizes, 1)], shape)
    indices = [grid.reshape(shape) for grid in torch.meshgrid(*map(torch.arange, sizes), indexing="ij")]
    for axis, label in enumerate(labels):
        inner = shape[axis]
        for factor in label:
            inner //= factor.size
            if factor.origin:
                found = (indices[factor.origin - 1] // factor.stride % factor.size).movedim(axis, -1)
                assert (found == torch.arange(shape[axis]) // inner % factor.size).all()


def test_the_names_of_axes_through_attention(debug, device):
    def forward(self, ids):
        h = self.table(ids)
        split = self.fc(h).view(2, 5, 3, 4)
        scores = torch.einsum("bqhd,bkhd->bhqk", split, split)
        mixed = scores.softmax(-1) @ split.transpose(1, 2)
        rows = mixed.permute(2, 0, 1, 3).flatten(2).flatten(0, 1)
        lost = torch.fft.rfft(h.cpu()).real
        return rows.sum(0) + lost.sum().to(h.device)

    model = net(forward, table=nn.Embedding(7, 6), fc=nn.Linear(6, 12)).to(device)
    run = debug(model, torch.randint(7, (2, 5)).to(device))
    run("continue")
    assert {each["name"]: each.get("axes") for each in run("locals")["locals"] if "shape" in each} == {
        "ids": ["batch", "position"],
        "h": ["batch", "position", "channel"],
        "split": ["batch", "position", "head", "channel"],
        "scores": ["batch", "head", "position", "position"],
        "mixed": ["batch", "head", "position", "channel"],
        "rows": ["position×batch", "channel"],
        "lost": None,
    }
    assert "axes, guessed batch, position, head, channel" in run.text("info split")
    assert "3 tiles, 5 down, 4 across" in run.text("map split")


def test_a_sequence_layer_corrects_the_guess_and_a_shape_error_names_the_axes():
    model = net(lambda self, x: self.fc(self.rnn(x)[0].mT), rnn=nn.GRU(4, 6), fc=nn.Linear(6, 1))
    assert "[7, 6, 3] is (position, channel, batch)" in " ".join(check(model, torch.randn(7, 3, 4)).findings[0].details)


def run(function, *shape, loss=None):
    """The input goes through a layer first, which mixes its channels."""
    layer = nn.Conv2d(shape[1], shape[1], 1) if len(shape) == 4 else nn.Linear(shape[-1], shape[-1])
    return check(net(lambda self, x: function(self.layer(x)), layer=layer), torch.randn(shape), loss=loss)


def heads_split_by_view(h):
    q = h.view(2, 3, 10, 4)  # here
    return F.scaled_dot_product_attention(q, q, q).view(2, 10, 12)


def as_many_heads_as_positions(h):
    q = h.view(2, 4, 4, 3).transpose(1, 2)
    return ((q @ q.mT).softmax(-1) @ q).reshape(2, 4, 12)  # here


def channels_last_by_view(h):
    return h.view(2, -1, 6).tanh()  # here


def tokens_to_image(h):
    return F.avg_pool2d(h.reshape(2, 6, 4, 4), 2)  # here


def transposed_by_view(h):
    return F.max_pool1d(h.view(2, 6, 10), 2)  # here


def flattened_and_read_back_wrongly(h):
    return h.flatten(1).tanh().view(2, 4, 5, 6).softmax(-1)  # here


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (heads_split_by_view, (2, 10, 12)),
        (as_many_heads_as_positions, (2, 4, 12)),
        (channels_last_by_view, (2, 6, 4, 5)),
        (tokens_to_image, (2, 16, 6)),
        (transposed_by_view, (2, 10, 6)),
        (flattened_and_read_back_wrongly, (2, 6, 4, 5)),
    ],
)
def test_scrambled_reshape(function, shape):
    named(run(function, *shape), "scrambled-reshape", "permute")


def windows(h):
    parts = h.permute(0, 2, 3, 1).view(2, 2, 4, 2, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, 8)
    mixed = F.scaled_dot_product_attention(parts, parts, parts)
    return mixed.view(2, 2, 2, 4, 4, 8).permute(0, 5, 1, 3, 2, 4).reshape(2, 8, 8, 8)


def group_norm_by_hand(h):
    groups = h.view(2, 4, -1)
    return ((groups - groups.mean(-1, keepdim=True)) / groups.std(-1, keepdim=True)).view_as(h)


def slot_attention(h):
    claims = (h[:, :3] @ h.mT).softmax(1)
    return claims @ h / claims.sum(-1, keepdim=True)


def linear_attention(h):
    return h.softmax(-1) @ (h.softmax(1).mT @ h)


NORMAL = {
    "windows": (windows, (2, 8, 8, 8)),
    "pixel shuffle": (lambda h: h.view(2, 2, 2, 2, 4, 4).permute(0, 1, 4, 2, 5, 3).reshape(2, 2, 8, 8), (2, 8, 4, 4)),
    "channel shuffle": (lambda h: h.view(2, 2, 4, 4, 4).transpose(1, 2).reshape(2, 8, 4, 4), (2, 8, 4, 4)),
    "group norm": (group_norm_by_hand, (2, 8, 4, 4)),
    "stacked frames": (lambda h: h.reshape(2, 6, 16).tanh(), (2, 12, 8)),
    "heads into the batch": (lambda h: h.view(3, 3, 3, 3).transpose(1, 2).reshape(9, 3, 3).view(3, 3, 3, 3), (3, 3, 9)),
    "slots": (slot_attention, (2, 7, 4)),
    "linear attention": (linear_attention, (2, 7, 4)),
    "keys first": (lambda h: h.mT @ (h @ h.mT).softmax(1), (2, 7, 4)),
    "attention pooling": (lambda h: (h[..., :1].softmax(1) * h).sum(1), (2, 7, 4)),
    "channel gate": (lambda h: (h.mean(1, keepdim=True).softmax(-1) * h).mean(1), (2, 7, 4)),
    "positions": (lambda h: (h + torch.arange(7.0)[:, None].expand(7, 4).sin()).mean(1), (7, 7, 4)),
}


@pytest.mark.parametrize("name", NORMAL)
def test_normal(name):
    function, shape = NORMAL[name]
    assert [each.kind for each in run(function, *shape).findings if not each.kind.startswith("export")] == []


def over_queries(h):
    weights = (h @ h.mT).softmax(dim=-2)  # here
    return F.dropout(weights, 0.1) @ h


def over_heads(h):
    q = h.view(2, 7, 2, 2).transpose(1, 2)
    weights = torch.softmax(q @ q.mT, 1)  # here
    return torch.einsum("bhqk,bhkd->bqhd", weights, q)


def summed_by_hand(h):
    weights = F.softmax(torch.bmm(h, h.mT), dim=1)  # here
    return (weights[..., None] * h[:, None]).sum(2)


@pytest.mark.parametrize("function", [over_queries, over_heads, summed_by_hand])
def test_a_softmax_along_another_axis_than_the_sum(function):
    named(run(function, 2, 7, 4), "wrong-axis", "do not add up to 1")


def test_positions_from_a_table_that_is_cut_by_the_batch():
    def forward(self, x):
        h = self.fc(x) + self.table[: x.size(0)]  # here
        return F.scaled_dot_product_attention(h, h, h)

    model = net(forward, fc=nn.Linear(4, 4))
    model.register_buffer("table", torch.randn(20, 1, 4))
    named(check(model, torch.randn(3, 7, 4)), "wrong-axis", "counts along the batch")


def test_a_softmax_along_another_axis_than_the_classes():
    def over_positions(h):
        return h.log_softmax(1)  # here

    def soft(out):
        return F.cross_entropy(out, F.one_hot(labels, 4).float())  # here

    labels = torch.randint(4, (2, 7))
    report = run(over_positions, 2, 7, 4, loss=lambda out: F.nll_loss(out.mT, labels))
    named(report, "wrong-axis", "axis 1 (position)", "for the classes")
    named(run(torch.tanh, 2, 7, 4, loss=soft), "wrong-axis", "last axis")


def test_clusters_that_compete_are_a_note():
    report = run(lambda h: h.softmax(-1).mT @ h, 2, 7, 4)
    assert report.ok and "wrong-axis" in [each.kind for each in report.findings]
