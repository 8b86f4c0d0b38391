"""Programs that look odd and are right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.diagnosis.programs import batch, check, mlp, net, square

PROGRAMS = []


def healthy(build):
    PROGRAMS.append(build)
    return build


@healthy
def sequence_first_lstm():
    model = net(lambda self, x: self.fc(self.rnn(x)[0]), rnn=nn.LSTM(6, 8), fc=nn.Linear(8, 3))
    return check(model, torch.randn(7, 4, 6))


@healthy
def sequence_first_classifier_with_as_many_steps_as_samples():
    model = net(lambda self, x: self.rnn(self.table(x))[0][-1], table=nn.Embedding(9, 6), rnn=nn.GRU(6, 8))
    return check(model, torch.randint(9, (5, 5)))


@healthy
def sequence_first_transformer_on_one_sample():
    return check(nn.TransformerEncoderLayer(8, 2, 16), torch.randn(7, 1, 8))


@healthy
def sequence_first_transformer():
    return check(nn.Transformer(8, 2, 1, 1, 16), torch.randn(5, 3, 8), torch.randn(5, 3, 8))


@healthy
def padded_transformer_in_eval():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    return check(model.requires_grad_(False), torch.randn(3, 5, 8), src_key_padding_mask=padding)


@healthy
def unbatched_sequence():
    return check(nn.LSTM(6, 8), batch())


@healthy
def unbatched_image():
    return check(nn.Conv2d(3, 3, 3, padding=1), torch.randn(3, 8, 8))


@healthy
def graph_convolution():
    model = net(lambda self, x, edges: edges @ self.fc(x), fc=nn.Linear(6, 4))
    return check(model, batch(), torch.rand(8, 8))


@healthy
def message_passing():
    def forward(self, x, source, target):
        return torch.zeros(8, 4).index_add(0, target, self.fc(x)[source])

    return check(net(forward, fc=nn.Linear(6, 4)), batch(), torch.randint(8, (30,)), torch.randint(8, (30,)))


@healthy
def graph_attention():
    def forward(self, x):
        return F.leaky_relu(self.a(x) + self.b(x).squeeze(1)).softmax(1) @ x

    return check(net(forward, a=nn.Linear(6, 1), b=nn.Linear(6, 1)), batch())


@healthy
def moving_average_target():
    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x + 0.1)
        return -F.cosine_similarity(self.predictor(self.student(x)), target).mean()

    student = mlp(6, 16, 4)
    return check(net(forward, student=student, teacher=copy.deepcopy(student), predictor=nn.Linear(4, 4)), batch())


@healthy
def momentum_contrast():
    model = net(lambda self, x: self.query(x) @ self.key(x).detach().T, query=mlp(6, 16, 4), key=mlp(6, 16, 4))
    return check(model, batch(), loss=lambda logits: F.cross_entropy(logits, torch.arange(8)))


@healthy
def matching_in_both_directions():
    model = net(lambda self, x, y: (self.a(x) @ self.b(y).T).softmax(0), a=nn.Linear(6, 3), b=nn.Linear(6, 3))
    return check(model, batch(), batch())


@healthy
def softmax_shifted_by_the_largest_score():
    return check(net(lambda self, x: (self.fc(x) - self.fc(x).max()).softmax(1), fc=nn.Linear(6, 3)), batch())


@healthy
def target_network():
    def loss(output):
        values, later = output
        return F.smooth_l1_loss(values[:, 0], torch.randn(8) + 0.9 * later.max(1).values)

    model = net(lambda self, x: (self.q(x), self.target(x).detach()), q=mlp(6, 16, 3), target=mlp(6, 16, 3))
    return check(model, batch(), loss=loss)


@healthy
def distillation_from_another_architecture():
    def forward(self, x):
        soft = self.teacher(x).softmax(1).detach()
        return F.cross_entropy(self.student(x), soft) + F.cross_entropy(self.student(x), self.teacher(x).argmax(1))

    return check(net(forward, student=mlp(6, 3), teacher=mlp(6, 32, 3)), batch())


@healthy
def discriminator_step():
    def forward(self, real):
        fake = self.generator(torch.randn(8, 3)).detach()
        return F.softplus(self.critic(fake)).mean() + F.softplus(-self.critic(real)).mean()

    return check(net(forward, generator=mlp(3, 16, 6), critic=mlp(6, 16, 1)), batch())


@healthy
def gradient_penalty():
    def forward(self, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).pow(2).mean()

    return check(net(forward, critic=mlp(6, 16, 1, act=nn.Tanh)), batch())


@healthy
def linear_probe():
    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.head(features)

    return check(net(forward, backbone=mlp(6, 16, 8).eval(), head=nn.Linear(8, 2)), batch(), loss=square)


@healthy
def inference_that_returns_classes():
    return check(net(lambda self, x: self.fc(x).argmax(1), fc=nn.Linear(6, 3)), batch())


@healthy
def straight_through_rounding():
    def forward(self, x):
        h = self.a(x)
        return self.b(h + (h.round() - h).detach())

    return check(net(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 2)), batch())


@healthy
def outer_products_and_pairwise_distances():
    def forward(self, x):
        a, b = self.a(x), self.b(x)
        distances = a.pow(2).sum(1, keepdim=True) + b.pow(2).sum(1) - 2 * a @ b.T
        return distances, a[:, 0, None] * b[:, 1], a[:, 0].unsqueeze(1).exp() * b[:, 1]

    return check(net(forward, a=nn.Linear(6, 4), b=nn.Linear(6, 4)), batch())


@healthy
def pairwise_ranking_loss():
    return check(mlp(6, 1), batch(), loss=lambda scores: F.softplus(scores - scores.squeeze(1)).mean())


@healthy
def as_many_frequencies_as_samples():
    model = net(lambda self, t: self.fc((t * torch.arange(8.0).exp()).sin()), fc=nn.Linear(8, 2))
    return check(model, torch.rand(8, 1))


def residual(depth, prepare):
    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.scale * block(x)
        return self.head(x)

    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), mlp(16, 32, 16)) for _ in range(depth))
    model = net(forward, stem=nn.Linear(6, 16), blocks=blocks, head=nn.Linear(16, 2), scale=1.0)
    prepare(model)
    return check(model, batch(), loss=square)


@healthy
def deep_pre_norm():
    return residual(48, lambda model: None)


@healthy
def layer_scale():
    return residual(6, lambda model: setattr(model, "scale", nn.Parameter(torch.full((16,), 1e-6))))


@healthy
def zero_initialised_residuals():
    return residual(6, lambda model: [nn.init.zeros_(block[1][2].weight) for block in model.blocks])


@healthy
def zero_initialised_head():
    return residual(3, lambda model: nn.init.zeros_(model.head.weight))


@healthy
def ten_plain_layers():
    return check(mlp(6, *[32] * 9, 2), batch(32), loss=square)


@healthy
def large_targets():
    return check(mlp(6, 16, 16, 1), batch() * 100, loss=lambda output: F.mse_loss(output, torch.full((8, 1), 3e5)))


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.aside, self.decoder = nn.Linear(6, 2), nn.Linear(6, 2), nn.Linear(2, 6)

    def forward(self, x):
        return self.main(x) if self.training else (self.main(x), self.aside(x))

    def decode(self, code):
        return self.decoder(code)


@healthy
def head_for_eval_only():
    return check(Auxiliary(), batch(), loss=square)


@healthy
def head_that_the_loss_leaves_out():
    return check(Auxiliary().eval(), batch(), loss=lambda output: square(output[0]))


@healthy
def sparse_relu():
    model = mlp(6, 128, 6)
    model[0].bias.data.fill_(-1.2)
    return check(model, batch(64))


@healthy
def satisfied_hinge():
    return check(net(lambda self, x: F.relu(-9 - self.fc(x)).mean(), fc=nn.Linear(6, 20)), batch())


@healthy
def one_sample_and_one_token():
    def forward(self, x):
        return (self.q(x) @ x.mT).softmax(-1) @ self.v(x)

    return check(net(forward, q=nn.Linear(6, 6), v=mlp(6, 4, 6)), torch.randn(1, 1, 6))


@healthy
def log_softmax_before_cross_entropy():
    model = nn.Sequential(nn.Linear(6, 3), nn.LogSoftmax(1))
    return check(model, batch(), loss=lambda output: F.cross_entropy(output, torch.zeros(8, dtype=torch.long)))


@healthy
def monte_carlo_dropout():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 2)).eval()
    model[1].train()
    return check(model, batch())


@healthy
def batch_statistics():
    norms = nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False)
    return check(nn.Sequential(nn.Linear(6, 6), *norms, nn.Dropout()), batch())


@healthy
def handwritten_batchnorm():
    class Whiten(nn.Module):
        def forward(self, x):
            return (x - x.mean(0)) / (x.var(0) + 1e-5).sqrt()

    return check(nn.Sequential(nn.Linear(6, 6), Whiten()), batch())


@healthy
def checkpointing():
    def forward(self, x):
        return checkpoint(self.c, checkpoint(self.b, self.a(x), use_reentrant=True), use_reentrant=False)

    return check(net(forward, a=mlp(6, 6), b=mlp(6, 6, 6), c=mlp(6, 6, 2)), batch(), loss=square)


@healthy
def reparametrised_lazy_and_scripted_layers():
    utils = nn.utils.parametrizations
    layers = utils.weight_norm(nn.Linear(6, 6)), utils.spectral_norm(nn.Linear(6, 6)), nn.LazyLinear(6)
    return check(nn.Sequential(*layers, torch.jit.script(mlp(6, 6, 2))), batch(), loss=square)


@healthy
def sparse_embedding_in_bfloat16():
    return check(nn.Sequential(nn.Embedding(20, 6, sparse=True), mlp(6, 8, 2)).bfloat16(), torch.randint(20, (4, 5)))


@healthy
def frozen_layers_hidden_in_a_list():
    model = net(lambda self, x: self.fc(self.hidden[0](x)), hidden=[mlp(6, 6).requires_grad_(False)], fc=mlp(6, 2))
    return check(model, batch())


@healthy
def a_function_that_closes_over_a_model():
    model = mlp(6, 8, 2)
    return check(lambda x: model(x) * 2, batch())


def selector(pick):
    model = net(lambda self, x: self.head(x.gather(1, pick(self, x))), score=nn.Linear(6, 6), head=nn.Linear(3, 2))
    return check(model, batch(), loss=square)


@healthy
def selector_under_no_grad():
    return selector(torch.no_grad()(lambda self, x: self.score(x).topk(3).indices))


@healthy
def selector_that_is_detached():
    return selector(lambda self, x: self.score(x).detach().softmax(1).argsort(1)[:, :3])


def one_expert(mix):
    model = net(lambda self, x: mix(self.gate(x), self.expert(x)), gate=nn.Linear(6, 1), expert=mlp(6, 8, 6))
    return check(model, torch.randn(4, 5, 6), loss=square)


@healthy
def one_expert_in_a_stack():
    return one_expert(lambda scores, out: (scores.softmax(-1).unsqueeze(-1) * torch.stack([out], 2)).sum(2))


@healthy
def one_expert_in_a_loop():
    return one_expert(lambda scores, out: sum(scores.softmax(-1)[..., n : n + 1] * out for n in range(1)))


@healthy
def one_expert_in_an_einsum():
    return one_expert(lambda scores, out: torch.einsum("...e,...de->...d", scores.softmax(-1), out[..., None]))


@healthy
def one_expert_chosen_by_topk():
    return one_expert(lambda scores, out: scores.softmax(-1).topk(1).values * out)


@healthy
def one_expert_chosen_before_the_softmax():
    return one_expert(lambda scores, out: scores.topk(1).values.softmax(-1) * out)


@healthy
def softmax_over_rows_and_then_columns():
    return check(
        net(lambda self, x: self.fc(x).softmax(1).mT.contiguous().softmax(1), fc=nn.Linear(6, 5)), torch.randn(4, 5, 6)
    )


@healthy
def sigmoid_that_caps_logits():
    def loss(output):
        return F.binary_cross_entropy_with_logits(30 * output.sigmoid() - 15, torch.ones(8, 2))

    return check(mlp(6, 2), batch(), loss=loss)


@healthy
def handwritten_loss_on_negative_logits():
    def forward(self, x):
        scores = self.fc(x) + -9
        return (scores.clamp(min=0) + (-scores.abs()).exp().log1p()).mean()

    return check(net(forward, fc=nn.Linear(6, 20)), batch())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", PROGRAMS, ids=lambda build: build.__name__)
def test_no_false_alarm(build):
    report = build()
    assert report.ok, str(report)
