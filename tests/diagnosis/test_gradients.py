import pytest
import torch
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, named, net, square


def two_layers(forward):
    return net(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 2))


def detaches(self, x):
    return self.b(x + self.a(x).detach())  # here


def takes_data(self, x):
    return self.b(self.a(x).data)  # here


def takes_an_item(self, x):
    scale = self.a(torch.ones(6)).mean().item()  # here
    return self.b(x) * (scale + 1)


def goes_through_a_list(self, x):
    rows = self.a(x).tolist()  # here
    return self.b(torch.tensor(rows))


def runs_under_no_grad(self, x):
    with torch.no_grad():
        h = self.a(x)  # here
        h = h.relu()
    return self.b(h)


def thresholds(self, x):
    gate = self.a(x).sigmoid() > 0.5  # here
    return self.b(x * gate.float())


def rounds(self, x):
    return self.b((self.a(x) * 4).round())  # here


def keeps_only_indices(self, x):
    _, chosen = self.a(x).topk(2)  # here
    return self.b(x) * x.gather(1, chosen)


def rewraps(self, x):
    return self.b(self.a(x).detach().requires_grad_())  # here


def copies_into_a_new_leaf(self, x):
    return self.b(torch.tensor(self.a(x), requires_grad=True))  # here


def wraps_in_a_parameter(self, x):
    return self.b(nn.Parameter(self.a(x)))  # here


def samples(self, x):
    return self.b(torch.distributions.Normal(self.a(x), 1).sample())  # here


def draws(self, x):
    return self.b(torch.normal(self.a(x), 1))  # here


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (detaches, ".detach()"),
        (takes_data, ".data"),
        (takes_an_item, ".item()"),
        (goes_through_a_list, ".tolist()"),
        (runs_under_no_grad, "no_grad (test_gradients.py:"),
        (thresholds, "comparison"),
        (rounds, "round"),
        (keeps_only_indices, "topk"),
        (rewraps, ".detach()"),
        (copies_into_a_new_leaf, "torch.tensor"),
        (wraps_in_a_parameter, "wrapped anew"),
        (samples, "rsample"),
        (draws, "randn_like"),
    ],
)
@pytest.mark.parametrize("loss", [None, square])
def test_the_line_that_cut_the_graph(forward, phrase, loss):
    named(check(two_layers(forward), batch(), loss=loss), "no-gradient", phrase, "a.weight and a.bias", module="")


def test_a_loss_with_no_gradient_at_all():
    def loss(output):
        return (output.argmax(1) != 0).float().mean()  # here

    assert named(check(mlp(6, 8, 3), batch(), loss=loss), "no-gradient", "at all").severity == "error"


def test_a_loss_term_that_was_made_a_number():
    def loss(output):
        return square(output[1]) + square(output[0]).item()  # here

    model = two_layers(lambda self, x: (self.a(x), self.b(x)))
    named(check(model, batch(), loss=loss), "no-gradient", "a.weight")


def test_a_result_that_is_dropped():
    def forward(self, x):
        self.a(x)  # here
        return self.b(x)

    named(check(two_layers(forward), batch(), loss=square), "no-gradient", "never used", module="a")


def test_a_layer_built_in_forward():
    def forward(self, x):
        return self.b(nn.Linear(6, 6)(x))  # here

    named(check(net(forward, b=nn.Linear(6, 2)), batch()), "unregistered-module", "built inside forward", module="")


def test_layers_in_a_plain_dict():
    def forward(self, x):
        return self.heads["a"](x)  # here

    named(check(net(forward, heads={"a": mlp(6, 4, 2)}), batch()), "unregistered-module", "heads['a'] is kept")


def test_a_parameter_in_a_plain_list():
    def forward(self, x):
        return self.b(x * self.scales[0])  # here

    model = net(forward, scales=[nn.Parameter(torch.ones(6))], b=nn.Linear(6, 2))
    named(check(model, batch()), "unregistered-module", "ParameterList")


class Typo(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)  # here

    def forward(self, x):
        return self.first(self.first(x).tanh())


def test_a_layer_that_no_code_calls():
    named(check(Typo(), batch()), "unused-module", module="second")


def test_a_dead_layer_explains_the_dead_ones_after_it():
    model = mlp(6, 32, 32, 2)
    model[0].bias.data.fill_(-20)
    model[2].bias.data.fill_(-0.1)
    finding = named(check(model, batch()), "dead-units", "32 of 32", "mean of 0.bias is -20", module="1", marked=False)
    assert {other.kind for other in finding.consequences} == {"no-gradient", "dead-units"}


def test_nearly_all_units_are_dead():
    model = mlp(6, 64, 2)
    model[0].bias.data[2:] = -20
    named(check(model, batch(64)), "dead-units", "62 of 64", marked=False)


def test_a_dead_output():
    model = nn.Sequential(mlp(6, 16, 1), nn.ReLU())
    model[0][2].bias.data.fill_(-3)
    named(check(model, batch(16)), "dead-units", "1 of 1 unit ", marked=False)


def test_small_weights_make_gradients_vanish():
    def forward(self, x):
        for layer in self.layers:
            x = (layer(x) * 0.05).tanh()
        return x

    model = net(forward, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(8)))
    named(check(model, batch()), "vanishing-gradient", "of 8", marked=False)


def test_a_recurrence_makes_gradients_explode():
    def forward(self, x):
        for _ in range(30):
            x = x @ self.step.T  # here
        return x

    model = net(forward, step=nn.Parameter(torch.randn(6, 6)))
    named(check(model, batch()), "exploding-gradient", "of 30")


def test_raw_data_saturates_a_tanh():
    named(check(mlp(6, 32, 2, act=nn.Tanh), batch() * 1000), "dead-units", "saturated", module="1", marked=False)


def test_a_model_that_cannot_learn_at_all():
    def forward(self, x):
        prediction = self.fc(x).detach().requires_grad_()  # here
        return nn.functional.mse_loss(prediction, x)

    named(check(net(forward, fc=nn.Linear(6, 6)), batch()), "no-gradient", "No parameter has a gradient")


def test_the_indices_are_the_cut_and_not_a_comparison_beside_them():
    def forward(self, x):
        best, where = self.a(x).topk(2)  # here
        where = where.masked_fill(best < -1e9, 0)
        return self.b(x) * x.gather(1, where)

    named(check(two_layers(forward), batch(), loss=square), "no-gradient", "result of topk")


class HandwrittenNorm(nn.Module):
    def forward(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-12).rsqrt()


@pytest.mark.parametrize(
    ("norm", "phrase"),
    [
        (lambda: nn.LayerNorm(16, eps=1e-12), "1 of the 8 rows constant"),
        (lambda: nn.RMSNorm(16, eps=1e-12), "1 of the 8 rows 0"),
        (lambda: nn.GroupNorm(2, 16, eps=1e-12), "2 of the 16 rows constant"),
        (lambda: net(lambda self, x: nn.functional.normalize(x, eps=1e-6)), "1 of the 8 rows 0"),
        (HandwrittenNorm, "spread as small as 1e-6"),
    ],
)
def test_a_constant_row_in_a_norm_is_blamed_and_not_the_depth(device, norm, phrase):
    layers = [part for _ in range(3) for part in (nn.Linear(16, 16), norm())]
    for layer in layers[::2]:
        nn.init.zeros_(layer.bias)
    x = batch(8, 16)
    x[3] = 0
    report = check(nn.Sequential(*layers).to(device), x.to(device))
    assert "eps" in named(report, "exploding-gradient", phrase, module="1", marked=False).hint


@pytest.mark.parametrize(("width", "kind"), [(8, "vanishing-gradient"), (256, "exploding-gradient")])
def test_batchnorm_over_two_values_is_blamed_and_not_the_depth(width, kind):
    layers = [part for _ in range(10) for part in (nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU())]
    report = check(nn.Sequential(*layers, nn.Linear(width, 2)), batch(2, width))
    assert named(report, kind, "only 2 values", "larger batch", marked=False).op == "batch_norm"


def test_depth_is_still_blamed_beside_an_ordinary_norm():
    layers = [nn.Linear(6, 6) for _ in range(10)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=5)
    named(
        check(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), *layers), batch()),
        "exploding-gradient",
        "fan_in",
        marked=False,
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.start = nn.Linear(6, 6), nn.Linear(6, 6)
        self.spare = nn.Linear(6, 6)  # here
        self.prepare()

    def prepare(self):
        nn.init.zeros_(self.spare.bias)

    def init_state(self, x):
        return self.start(x)

    def forward(self, x, state=None):
        return self.cell(x + (self.init_state(x) if state is None else state))


def test_a_method_builds_if_only_the_constructor_calls_it_whatever_its_name():
    named(check(Recurrent(), batch(), batch()), "unused-module", module="spare")
