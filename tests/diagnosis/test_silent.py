import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, named, net

LABELS = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1])


def test_a_column_against_a_vector_in_a_loss_module():
    def loss(output):
        return nn.MSELoss()(output, torch.randn(8))  # here

    named(check(mlp(6, 1), batch(), loss=loss), "silent-broadcast", "[8, 1] against [8] to [8, 8]")


def test_a_handwritten_loss_is_named_once():
    labels = torch.rand(8).round()

    def loss(output):
        chance = output.sigmoid()
        hits = labels * chance.log()  # here
        misses = (1 - labels) * (1 - chance).log()
        return -(hits + misses).mean()

    faults = [finding for finding in check(mlp(6, 1), batch(), loss=loss).findings if finding.severity != "note"]
    assert {finding.kind for finding in faults} == {"silent-broadcast"} and faults[0].source.endswith("# here")


def test_a_target_that_was_given_an_axis_too_many():
    def loss(output):
        return ((output.squeeze(1) - torch.randn(8).unsqueeze(1)) ** 2).mean()  # here

    named(check(mlp(6, 1), batch(), loss=loss), "silent-broadcast")


def test_a_mask_without_its_channel_axis():
    def loss(output):
        return (output - torch.rand(4, 5, 5)).abs().mean()  # here

    named(check(nn.Conv2d(3, 1, 1), torch.randn(4, 3, 5, 5), loss=loss), "silent-broadcast", "to [4, 4, 5, 5]")


def test_a_broadcast_explains_the_mixing_that_it_causes():
    def forward(self, x):
        return self.a(x) + self.b(x).sum(1)  # here

    finding = named(check(net(forward, a=nn.Linear(6, 1), b=nn.Linear(6, 3)), batch()), "silent-broadcast")
    assert [other.kind for other in finding.consequences] == ["batch-mixing"]


def test_a_broadcast_into_an_unknown_op_is_a_note():
    model = net(lambda self, x: torch.fft.rfft(self.fc(x) - x[:, 0]).abs().mean(), fc=nn.Linear(6, 1))
    (finding,) = check(model, batch()).findings
    assert (finding.kind, finding.severity) == ("silent-broadcast", "note") and "fft_rfft" in finding.message


def test_a_lookup_for_each_sample_is_no_table_of_frequencies():
    def forward(self, x):
        return (self.fc(x) * self.schedule[LABELS]).mean()  # here

    model = net(forward, fc=nn.Linear(6, 1))
    model.register_buffer("schedule", torch.rand(3))
    named(check(model, batch()), "silent-broadcast")


def test_a_layer_norm_over_the_wrong_axis_is_no_batchnorm():
    def forward(self, x):
        return ((x - x.mean(0)) / x.std(0))[:, 0]  # here

    named(check(nn.Sequential(nn.Linear(6, 6), net(forward)), torch.randn(4, 5, 6)), "batch-mixing")


@pytest.mark.parametrize(
    "join", [lambda a, b: torch.cat([a, b], 1), lambda a, b: (a + b) / 2, lambda a, b: torch.stack([a, b], 1)[:, 0]]
)
def test_softmax_of_two_heads_before_cross_entropy(join):
    def forward(self, x):
        return F.cross_entropy(join(self.a(x).softmax(1), self.b(x).softmax(1)), LABELS)  # here

    named(check(net(forward, a=nn.Linear(6, 3), b=nn.Linear(6, 3)), batch()), "double-softmax")


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: w * x,
        lambda w, x: (w.squeeze(-1)[:, None] @ x)[:, 0],
        lambda w, x: torch.einsum("bti,btd->bid", w, x),
    ],
)
def test_a_single_weight_that_chooses_no_expert(use):
    def forward(self, x):
        weights = self.score(x).softmax(-1)  # here
        return use(weights, x)

    named(check(net(forward, score=nn.Linear(6, 1)), torch.randn(4, 5, 6)), "degenerate-softmax")


def softmax_over_the_batch(self, x):
    return self.fc(x.softmax(0)).mean(1)  # here


def normalises_over_everything(self, x):
    centred = x - x.mean()  # here
    return self.fc(centred).sum(1)


def scales_by_the_largest(self, x):
    largest = x.abs().max()  # here
    return self.fc(x / largest).sum(1)


def views_instead_of_permuting(self, x):
    h = self.fc(x.transpose(0, 1).contiguous())
    h = h.view(4, 5, 6)  # here
    return h.mean(1)


def flattens_both_directions(self, x):
    _, last = self.gru(x)
    return self.fc(last.reshape(4, 6))  # here


def attends_over_the_batch(self, x):
    return self.attention(x, x, x)[0].mean(1)  # here


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (softmax_over_the_batch, "softmax"),
        (normalises_over_everything, "reduces over the batch"),
        (views_instead_of_permuting, "wrong rows"),
        (flattens_both_directions, "wrong rows"),
        (attends_over_the_batch, "batch_first=True"),
        (scales_by_the_largest, "reduces over the batch"),
    ],
)
def test_samples_that_meet(forward, phrase):
    gru = nn.GRU(6, 3, batch_first=True, bidirectional=True)
    model = net(forward, fc=nn.Linear(6, 6), gru=gru, attention=nn.MultiheadAttention(6, 2))
    x = torch.randn(4, 5, 6)
    x[0] *= 2
    named(check(model, x), "batch-mixing", phrase)


def quantises(self, x):
    scale = x.abs().max().detach() / 127
    return self.fc(x + ((x / scale).round() * scale - x).detach())


def appends_the_spread(self, x):
    spread = (x.var(0) + 1e-8).sqrt().mean().expand(len(x), 1)
    return self.fc(torch.cat([x[:, 1:], spread], 1))


def keeps_a_running_mean(self, x):
    mean = x.mean(0)
    self.running.mul_(0.9).add_(0.1 * mean)
    return self.fc(x - mean)


def makes_prototypes(self, x):
    return torch.cdist(x, self.fc(x).view(4, 2, -1).mean(1))


@pytest.mark.parametrize("forward", [quantises, appends_the_spread, keeps_a_running_mean, makes_prototypes])
def test_samples_that_are_meant_to_meet(forward):
    model, x = net(forward, fc=nn.Linear(6, 6)), batch()
    model.register_buffer("running", torch.zeros(6))
    x[0] *= 4
    assert [(found.kind, found.severity) for found in check(model, x).findings] == [("batch-mixing", "note")]


def test_probabilities_given_as_logits():
    def forward(self, x):
        chances = self.fc(x).softmax(-1)  # here
        return -torch.distributions.Categorical(logits=chances).log_prob(LABELS).mean()

    named(check(net(forward, fc=nn.Linear(6, 3)), batch()), "double-softmax", "logits")


def test_mixing_is_found_behind_batchnorm_and_dropout():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3), nn.Softmax(0))
    named(check(model, batch()), "batch-mixing", module="4", marked=False)


def test_softmax_before_cross_entropy():
    def forward(self, x):
        return self.fc(x).softmax(-1).view(-1, 3)  # here

    report = check(net(forward, fc=nn.Linear(6, 3)), batch(), loss=lambda out: nn.CrossEntropyLoss()(out, LABELS))
    named(report, "double-softmax", "cross_entropy")


def test_sigmoid_before_a_loss_with_logits():
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    report = check(model, batch(), loss=lambda out: F.binary_cross_entropy_with_logits(out, torch.ones(8, 1)))
    named(report, "double-softmax", "sigmoid", module="1", marked=False)


def test_softmax_of_one_score():
    def forward(self, x):
        weights = self.score(x).tanh().softmax(-1)  # here
        return self.fc((weights * x).sum(1))

    model = net(forward, score=nn.Linear(6, 1), fc=nn.Linear(6, 2))
    finding = named(check(model, torch.randn(4, 5, 6)), "degenerate-softmax", "axis 2 of [4, 5, 1]", "linear in score")
    assert "score.weight" in finding.consequences[0].message


def functional_dropout(self, x):
    return F.dropout(self.fc(x), 0.3)  # here


def dropout_built_in_forward(self, x):
    return nn.Dropout(0.3)(self.fc(x))  # here


def attention_dropout(self, x):
    return F.scaled_dot_product_attention(self.fc(x), x, x, dropout_p=0.3)  # here


@pytest.mark.parametrize("forward", [functional_dropout, dropout_built_in_forward, attention_dropout])
def test_dropout_in_eval(forward):
    model, x = net(forward, fc=nn.Linear(6, 6)), torch.randn(4, 5, 6)
    assert check(model, x).ok
    named(check(model.eval(), x), "dropout-in-eval", "p=0.3")
