import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, named, net, square

FORWARD, BACKWARD = "nonfinite-forward", "nonfinite-backward"


def test_a_handwritten_norm_divides_zero_by_zero():
    def forward(self, x):
        return self.fc(x / x.norm(dim=1, keepdim=True))  # here

    x = batch()
    x[5] = 0
    finding = named(check(net(forward, fc=nn.Linear(6, 2)), x), FORWARD, "0 / 0 = NaN", "[5, 0]", "sample 5", module="")
    assert [other.kind for other in finding.consequences] == [BACKWARD]
    assert (finding.op, finding.root) == ("div", "Net")


def test_the_log_of_zero_behind_an_entropy():
    def loss(scores):
        chances = (scores * 1000).softmax(1)
        logs = chances.log()  # here
        return -(chances * logs).sum()

    finding = named(check(mlp(6, 4), batch(), loss=loss), FORWARD, "log(0) = -inf", "became NaN in mul", module="")
    assert finding.root is None


def test_a_handwritten_softmax_overflows():
    def forward(self, x):
        weights = (self.fc(x) * 300).exp()  # here
        return weights / weights.sum(1, keepdim=True)

    named(check(net(forward, fc=nn.Linear(6, 4)), batch()), FORWARD, "largest float32", "Subtract the maximum")


def test_an_overflow_is_blamed_and_not_the_mask_beside_it():
    def forward(self, x):
        mask = torch.full((8, 8), -math.inf, dtype=x.dtype).triu(1)
        scores = x @ x.T  # here
        return (mask + scores).softmax(1)

    x = batch().half()
    x[6] *= 300
    named(check(net(forward), x), FORWARD, "65504")


def test_a_cast_overflows():
    def forward(self, x):
        return (x * 1e6).half()  # here

    named(check(net(forward), batch()), FORWARD, "beyond 65504")


def test_a_fractional_power_of_a_negative_number():
    def forward(self, x):
        return self.fc(x).pow(0.5)  # here

    named(check(net(forward, fc=nn.Linear(6, 4)), batch()), FORWARD, ") ** 0.5 = NaN")


def test_a_reflected_division_keeps_its_order():
    def forward(self, x):
        return 2 / x.relu()  # here

    named(check(net(forward), batch()), FORWARD, "2 / 0 = inf")


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_input_already_held_it(bad):
    x = batch()
    x[3, 2] = bad
    named(check(mlp(6, 8, 2), x), FORWARD, "The input input already held", "[3, 2]", module="0", marked=False)


def test_a_weight_already_held_it():
    model = mlp(6, 8, 8, 2)
    model[2].weight.data[1, 4] = math.nan
    named(check(model, batch()), FORWARD, "2.weight already held NaN at [1, 4]", module="2", marked=False)


def test_a_weight_in_a_module_that_runs_fused():
    model = (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3).eval().requires_grad_(False)
    )
    model.layers[1].linear1.weight[0, 0] = math.nan
    named(check(model, torch.randn(2, 5, 8)), FORWARD, "layers.1.linear1.weight", marked=False)


def test_running_statistics_are_no_cause_in_training():
    def forward(self, x):
        return self.norm(x.log())  # here

    norm = nn.BatchNorm1d(6)
    norm.running_mean.fill_(math.nan)
    named(check(net(forward, norm=norm), batch()), FORWARD, "log made NaN")


def test_the_mean_of_an_empty_selection():
    def loss(output):
        return output[output > 100].mean()  # here

    named(check(mlp(6, 2), batch(), loss=loss), FORWARD, "is empty")


def test_every_label_is_ignored():
    def loss(output):
        return F.cross_entropy(output, torch.full((8,), -100))  # here

    named(check(mlp(6, 3), batch(), loss=loss), FORWARD, "ignore_index=-100")


def test_a_label_points_at_a_masked_class():
    def forward(self, x):
        return self.fc(x).masked_fill(torch.tensor([False, True, False]), -math.inf)

    def loss(output):
        return F.cross_entropy(output, torch.ones(8, dtype=torch.long))  # here

    named(check(net(forward, fc=nn.Linear(6, 3)), batch(), loss=loss), FORWARD, "The Inf is a mask")


def test_a_mask_made_by_multiplying():
    def forward(self, x):
        mask = (x > 0).float() * -math.inf  # here
        return (self.fc(x) + mask).softmax(1)

    named(check(net(forward, fc=nn.Linear(6, 6)), batch()), FORWARD, "0 * -inf = NaN")


def test_the_nan_that_was_selected_is_blamed_and_not_the_one_that_was_dropped():
    def forward(self, x):
        dropped = x.sqrt()
        kept = (x * 0) / (x * 0)  # here
        return torch.where(x > 0, dropped, kept).T[1:]

    named(check(net(forward), batch()), FORWARD)


def test_a_write_through_a_view():
    def forward(self, x):
        out = x.clone()
        out[:, 0].log_()  # here
        out[:, 1].mul_(2)
        return out + 1

    named(check(net(forward), batch()), FORWARD, "log_")


def test_a_nan_from_numpy():
    def forward(self, x):
        return self.fc(torch.from_numpy(numpy.log(x.numpy())))  # here

    named(check(net(forward, fc=nn.Linear(6, 2)), batch()), FORWARD, "outside the recorded ops")


def test_a_nan_comes_before_the_exception_that_it_causes():
    def forward(self, x):
        scale = self.fc(x).sqrt()  # here
        return torch.distributions.Normal(scale, 1.0, validate_args=True).rsample()

    report = check(net(forward, fc=nn.Linear(6, 3)), batch())
    (finding,) = [finding for finding in report.findings if finding.kind == FORWARD]
    assert finding.source.endswith("# here")
    assert [other.kind for other in finding.consequences] == ["exception"]


def test_the_root_of_a_zero_variance():
    def forward(self, x):
        h = self.fc(x)
        return (h - h.mean(1, keepdim=True)) / (h.var(1, keepdim=True).sqrt() + 1e-5)  # here

    x = batch()
    x[2] = 0
    named(check(net(forward, fc=nn.Linear(6, 4, bias=False)), x), BACKWARD, "sqrt(0)", "fc.weight")


def test_a_nan_that_where_hides_comes_back():
    def forward(self, x):
        logs = x.log()  # here
        scaled = logs * self.scale
        return torch.where(x > 0, scaled, 0.0)

    model = net(forward, scale=nn.Parameter(torch.ones(6)))
    named(check(model, batch()), BACKWARD, "comes back in the backward of mul")


def test_missing_targets_are_masked_too_late():
    target = batch(8, 2)
    target[1, 0] = math.nan

    def loss(output):
        errors = (output - target) ** 2  # here
        return errors[~target.isnan()].mean()

    named(check(mlp(6, 2), batch(), loss=loss), BACKWARD, "already held NaN at [1, 0]")


def test_a_custom_backward():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clamp(-1, 1)  # here

        @staticmethod
        def backward(context, gradient):
            return gradient / 0

    model = net(lambda self, x: Clip.apply(self.fc(x)) * 2, fc=nn.Linear(6, 2))
    named(check(model, batch()), BACKWARD, "Clip")


def test_a_chain_deeper_than_the_recursion_limit():
    def forward(self, x):
        x = x.log()  # here
        for _ in range(1500):
            x = x + 1
        return x

    named(check(net(forward), batch(1, 6)), FORWARD)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(x).masked_fill(x > 1, -math.inf).log_softmax(1),
        lambda self, x: self.fc(x) + (x < 1).float().log(),
        lambda self, x: torch.where(x < 1, self.fc(x), -math.inf),
        lambda self, x: self.fc(x).masked_fill(x > 1, math.inf).min(1).values,
        lambda self, x: self.fc(x).relu().sqrt(),
        lambda self, x: self.fc(x.log().nan_to_num(0, 0, 0)),
        lambda self, x: self.fc(x).masked_fill(x > -9, torch.finfo(x.dtype).min).softmax(1) * self.fc(x),
    ],
)
def test_masks_and_values_that_reach_nothing_are_no_fault(forward):
    report = check(net(forward, fc=nn.Linear(6, 6)), batch(), loss=lambda out: square(out.clamp(-9, 9)))
    assert report.ok, str(report)


@pytest.mark.parametrize("residual", [lambda x, branch: x + branch, lambda x, branch: branch + x, torch.maximum])
def test_the_layer_that_made_a_nan_first_is_blamed(device, residual):
    def forward(self, x):
        hidden = (torch.arange(3) == self.row)[:, None].to(x.device)
        h = self.fc(x)
        return residual(x, (h @ h.mT).masked_fill(hidden, -math.inf).softmax(-1) @ x)  # here

    # The later layers make NaNs of their own, in earlier rows.
    model = nn.Sequential(*(net(forward, fc=nn.Linear(4, 4), row=row) for row in (2, 1, 0)))
    named(check(model.to(device), torch.randn(2, 3, 4).to(device)), FORWARD, "scores of that row", module="0")


def test_the_first_of_two_independent_nans_is_blamed():
    def forward(self, x):
        first = x.log()  # here
        second = x.sqrt()
        return second, second + first

    named(check(net(forward), batch()), FORWARD, "log made")


IGNORED = torch.full((8,), -100)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: F.cross_entropy(out, IGNORED),
        lambda out: nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)(out, IGNORED * 0),
        lambda out: F.nll_loss(out.log_softmax(1), IGNORED),
        lambda out: F.cross_entropy(out, IGNORED, reduction="sum") / (IGNORED != -100).sum(),
        lambda out: F.cross_entropy(out, IGNORED, reduction="none").sum() / 0,
        lambda out: (out[:, 0] * (IGNORED > 0)).sum() / (IGNORED > 0).float().sum(),
    ],
)
def test_a_mean_over_no_labels_is_not_told_to_add_an_epsilon(loss):
    finding = named(check(mlp(6, 3), batch(), loss=loss), FORWARD, "over nothing", marked=False)
    assert "eps" not in finding.hint


def raises_in_its_own_words(self, x):
    h = self.fc(x).sqrt()  # here
    if not h.isfinite().all():
        raise ValueError("kaputt")


def asserts(self, x):
    h = self.fc(x).sqrt()  # here
    assert (h == h).all(), "kaputt"


def samples_from_it(self, x):
    h = self.fc(x).sqrt()  # here
    return torch.multinomial(h, 1)


@pytest.mark.parametrize("forward", [raises_in_its_own_words, asserts, samples_from_it])
def test_a_test_of_values_is_traced_whatever_it_says(forward):
    finding = named(check(net(forward, fc=nn.Linear(6, 3)), batch()), FORWARD, "sqrt made NaN")
    assert [other.kind for other in finding.consequences] == ["exception"]


def test_an_exception_beside_a_nan_is_not_put_down_to_it():
    def forward(self, x):
        return x.log() @ x  # here

    named(check(net(forward), batch()), "exception", "cannot combine")
