"""future-leak, padding-leak, and the ways in which samples mix that one probe would miss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.diagnosis.programs import check, named, net

WORDS, WIDTH = 11, 8
LENGTHS = torch.tensor([9, 3, 6, 5])


def kinds(report):
    assert not {"future-leak", "padding-leak"} & {each.kind for each in report.skipped}, str(report)
    return [finding.kind for finding in report.findings if not finding.kind.startswith("export")]


def attend(h, hidden):
    scores = (h @ h.mT / 3).masked_fill(hidden, -1e9)
    return scores.softmax(-1) @ h  # here


def above(h, diagonal=1):
    return torch.ones(h.shape[1], h.shape[1], dtype=torch.bool, device=h.device).triu(diagonal)


def inverted_mask(self, h):
    return attend(h, ~above(h, 0))


def mask_off_by_one(self, h):
    return attend(h, above(h, 2))


def centred_convolution(self, h):
    return self.conv(F.pad(h.mT, (1, 1))).mT  # here


def wrong_end_cut_off(self, h):
    wide = self.conv(F.pad(h.mT, (2, 2)))  # here
    return wide[..., 2:].mT


def norm_over_time(self, h):
    return self.group(h.mT).mT  # here


def batch_norm_over_time(self, h):
    return self.batch(h.mT).mT  # here


def mean_over_time(self, h):
    centre = h.mean(1, keepdim=True)  # here
    return h - centre


def both_directions(self, h):
    return self.both(h)[0]  # here


def no_causal_flag(self, h):
    return F.scaled_dot_product_attention(h, h, h)  # here


def causal(self, h):
    h = self.rnn(F.dropout(attend(h, above(h)), 0.3))[0]
    return self.conv(F.pad(F.layer_norm(h, [WIDTH]).mT, (2, 0))).mT + h.cumsum(1)


def sequence_model(forward, device="cpu"):
    parts = {
        "table": nn.Embedding(WORDS, WIDTH),
        "conv": nn.Conv1d(WIDTH, WIDTH, 3),
        "group": nn.GroupNorm(2, WIDTH),
        "batch": nn.BatchNorm1d(WIDTH),
        "both": nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
        "rnn": nn.GRU(WIDTH, WIDTH, batch_first=True),
        "padded": nn.Embedding(WORDS, WIDTH, padding_idx=0),
        "head": nn.Linear(WIDTH, WORDS),
    }
    return net(forward, **parts).to(device)


def only(report, kind, *phrases):
    """The layers that a case does not use are no part of it."""
    report.findings[:] = [each for each in report.findings if each.kind != "unused-module"]
    return named(report, kind, *phrases)


LEAKS = [
    *[inverted_mask, mask_off_by_one, centred_convolution, wrong_end_cut_off, norm_over_time],
    *[batch_norm_over_time, mean_over_time, both_directions, no_causal_flag],
]


@pytest.mark.parametrize("mix", [*LEAKS, causal])
@pytest.mark.parametrize("shifted", ["in the loss", "in the data", "in the model"])
def test_future_leak(mix, shifted):
    def forward(self, ids, labels=None):
        scores = self.head(mix(self, self.table(ids)))
        return scores if labels is None else F.cross_entropy(scores[:, :-1].mT, labels[:, 1:])

    text, model = torch.randint(WORDS, (3, 13)), sequence_model(forward)
    if shifted == "in the model":
        report = check(model, text, text.clone())
    elif shifted == "in the data":
        report = check(model, text[:, :-1], loss=lambda out: F.cross_entropy(out.flatten(0, 1), text[:, 1:].flatten()))
    else:
        report = check(model, text, loss=lambda out: F.nll_loss(out.log_softmax(-1)[:, :-1].mT, text[:, 1:]))
    if mix is causal:
        assert "future-leak" not in kinds(report)
    else:
        only(report, "future-leak", "shifted by 1 position along axis 1")


def test_a_signal_that_is_forecast_two_steps_ahead(device):
    def forward(self, x):
        return self.conv(x)  # here

    signal = torch.randn(2, 3, 22).to(device)
    model = net(forward, conv=nn.Conv1d(3, 3, 5, padding=2)).to(device)
    report = check(model, signal[..., :-2], loss=lambda out: F.mse_loss(out, signal[..., 2:]))
    named(report, "future-leak", "2 positions along axis 2")


def test_a_prompt_may_be_read_both_ways_and_a_source_in_full():
    def prefix(self, ids):
        hidden = above(ids) & (torch.arange(ids.shape[1]) >= 5)
        return self.head(attend(self.table(ids), hidden))

    def copying(self, source, so_far):
        h = self.table(so_far)
        return self.head(F.scaled_dot_product_attention(attend(h, above(h)), *[self.table(source)] * 2))

    text = torch.randint(WORDS, (3, 12))
    answers = text[:, 1:].masked_fill(torch.arange(11) < 4, -100)
    assert "future-leak" not in kinds(
        check(sequence_model(prefix), text, loss=lambda out: F.cross_entropy(out[:, :-1].mT, answers))
    )
    report = check(sequence_model(copying), text, text[:, :-1], loss=lambda out: F.cross_entropy(out.mT, text[:, 1:]))
    assert "future-leak" not in kinds(report)


def masked_mean(h, real):
    return (h * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def plain_mean(self, h, real):
    return h.mean(1)  # here


def plain_maximum(self, h, real):
    return h.amax(1)  # here


def last_position(self, h, real):
    return self.rnn(h)[0][:, -1]  # here


def not_packed(self, h, real):
    return masked_mean(self.both(h)[0], real)  # here


def queries_masked_for_keys(self, h, real):
    return masked_mean(attend(h, ~real[:, :, None]), real)


def well_masked(self, h, real):
    packed = pack_padded_sequence(attend(h, ~real[:, None]), real.sum(1), batch_first=True, enforce_sorted=False)
    return masked_mean(pad_packed_sequence(self.both(packed)[0], True, total_length=h.shape[1])[0], real)


def fixed_width(self, h, real):
    return h.flatten(1) @ torch.ones(9 * WIDTH, WIDTH) + masked_mean(h, real)


@pytest.mark.parametrize(
    "pool", [plain_mean, plain_maximum, last_position, not_packed, queries_masked_for_keys, well_masked, fixed_width]
)
@pytest.mark.parametrize("said_by", ["padding_idx", "mask", "lengths"])
def test_padding_leak(pool, said_by):
    def forward(self, ids, given=None):
        if said_by == "padding_idx":
            return self.head(pool(self, self.padded(ids), ids != 0))
        real = ~given if said_by == "mask" else torch.arange(ids.shape[1]) < given[:, None]
        return self.head(pool(self, self.table(ids), real))

    real = torch.arange(9) < LENGTHS[:, None]
    given = {"padding_idx": [], "mask": [~real], "lengths": [LENGTHS]}[said_by]
    model = sequence_model(forward)
    model.table.weight.data[0] = model.padded.weight.data[0] = 4  # So that it is the maximum.
    report = check(model, torch.randint(1, WORDS, (4, 9)) * real, *given)
    if pool in (well_masked, fixed_width):
        assert "padding-leak" not in kinds(report)
    else:
        assert only(report, "padding-leak", "6 padded positions are cut off").sample == 1


def test_padding_that_holds_anything_is_given_other_values(device):
    def forward(self, x, real):
        h = self.conv(x.mT).mT  # here
        return masked_mean(h, real)

    real = (torch.arange(9) < LENGTHS[:, None]).float().to(device)
    model = net(forward, conv=nn.Conv1d(2, 4, 3, padding=1)).to(device)
    named(check(model, torch.randn(4, 9, 2).to(device), real), "padding-leak", "hold other values", "the input real")


def test_segment_ids_and_class_labels_are_no_padding():
    def forward(self, ids, segments, labels):
        return self.head((self.table(ids) + self.table(segments)).mean(1) + self.table(labels))

    segments = (torch.arange(9) >= LENGTHS[:, None]).long()
    assert "padding-leak" not in kinds(check(sequence_model(forward), torch.randint(WORDS, (4, 9)), segments, LENGTHS))


def test_samples_that_mix_through_a_second_input():
    def forward(self, x, weights):
        shares = weights / weights.sum()  # here
        return self.fc(x) * shares

    named(check(net(forward, fc=nn.Linear(3, 2)), torch.randn(6, 3), torch.rand(6, 1)), "batch-mixing")


@pytest.mark.parametrize("holder", [0, 3, 5])
def test_a_maximum_over_the_batch_whichever_sample_holds_it(holder):
    def forward(self, x):
        peak = x.abs().max()  # here
        return self.fc(x / peak)

    x = torch.randn(6, 3)
    x[holder] = 9
    named(check(net(forward, fc=nn.Linear(3, 2)), x), "batch-mixing")


@pytest.mark.parametrize("sign", ["padding", "positions", "loss", "shift", "none"])
def test_a_missing_batch_first_where_the_sequence_axis_survives(sign):
    def forward(self, ids):
        h = self.table(ids) + (self.places(torch.arange(9)) if sign == "positions" else 0)
        return self.head(self.rnn(h)[0])  # here

    ids = torch.randint(1, WORDS, (4, 9)) * (torch.arange(9) < LENGTHS[:, None] if sign == "padding" else 1)
    tables = {"table": nn.Embedding(WORDS, WIDTH, padding_idx=0), "places": nn.Embedding(9, WIDTH)}
    losses = {
        "loss": lambda out: F.cross_entropy(out.mT, torch.ones_like(ids)),
        "shift": lambda out: F.cross_entropy(out[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
    }
    report = check(
        net(forward, **tables, rnn=nn.LSTM(WIDTH, WIDTH), head=nn.Linear(WIDTH, WORDS)), ids, loss=losses.get(sign)
    )
    if sign == "none":
        assert report.ok and kinds(report)[0] == "batch-mixing"
    else:
        named(report, "batch-mixing", "batch_first=True", "That axis is the batch")
