import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, named, net


def explained(forward, x, *phrases, loss=None, **parts):
    return named(check(net(forward, **parts), x, loss=loss), "exception", *phrases)


def test_a_skip_connection_of_the_wrong_size():
    def forward(self, x):
        up = F.interpolate(F.max_pool2d(x, 2), scale_factor=2).relu()
        return torch.cat([x, up], 1)  # here

    phrases = "axis 2 of the first is 7", "size 6 comes from interpolate", "size 7 comes from axis 2 of the input x"
    explained(forward, torch.randn(2, 3, 7, 8), *phrases)


def test_a_product_without_its_transpose():
    def forward(self, x):
        return self.q(x) @ self.k(x)  # here

    explained(forward, batch(), "size 4 comes from linear in q", "Transpose", q=nn.Linear(6, 4), k=nn.Linear(6, 4))


def test_a_residual_of_the_wrong_width():
    def forward(self, x):
        return x + self.fc(x).tanh()  # here

    explained(forward, batch(), "[8, 6] with [8, 5]", "size 5 comes from linear in fc", fc=nn.Linear(6, 5))


def test_a_view_with_the_wrong_count():
    def forward(self, x):
        return x.view(-1, 7)  # here

    explained(forward, batch(), "a multiple of 7 elements, not 48")


def test_a_view_after_a_permute_and_an_elementwise_op():
    def forward(self, x):
        return x.permute(1, 0).relu().view(-1)  # here

    explained(forward, batch(), "not contiguous because of permute")


def test_norms_and_recurrent_layers_name_the_axis():
    def forward(self, x):
        return self.layer(x)  # here

    x = torch.randn(2, 5, 6)
    explained(forward, x, "expects 6 channels", "movedim(2, 1)", layer=nn.BatchNorm1d(6))
    explained(forward, x, "expects 4 features", layer=nn.LayerNorm(4))
    explained(forward, x, "expects 4 features", layer=nn.GRU(4, 3))
    explained(forward, x, "shorter than the kernel, 9", layer=nn.Conv1d(5, 3, 9))
    explained(forward, x[:1, 0], "needs two values", layer=nn.BatchNorm1d(6))


def test_where_a_dtype_came_from():
    def forward(self, x):
        scaled = x * torch.tensor(numpy.ones(6))
        return self.fc(scaled.relu())  # here

    explained(
        forward, batch(), "float64 comes from the result of tensor", "float32 comes from fc.weight", fc=nn.Linear(6, 2)
    )


def test_float_indices():
    def forward(self, x):
        return self.table(x / 2)  # here

    explained(forward, torch.arange(4), "needs int64", "float32 comes from the result of div", table=nn.Embedding(4, 2))


def test_where_a_device_came_from():
    def forward(self, x):
        offsets = torch.ones(6, device="meta")
        return torch.cat([x[0], offsets * 2])  # here

    explained(forward, batch(), "meta comes from `offsets` (line ", "cpu comes from the input x")


def test_a_label_out_of_range():
    def loss(output):
        return F.cross_entropy(output, torch.tensor([1, -100, 2, 3, 1, 1, 2, 3]))  # here

    named(check(mlp(6, 3), batch(), loss=loss), "exception", "Label 3 at [3]", "0 to 2", "2 of 8", module="")


def test_classes_on_the_last_axis():
    def loss(output):
        return F.cross_entropy(output, torch.zeros(2, 5, dtype=torch.long))  # here

    named(check(mlp(6, 3), torch.randn(2, 5, 6), loss=loss), "exception", "needs labels [2, 3], not [2, 5]", "flatten")


def test_indices_out_of_range():
    def gathers(self, x):
        return x.gather(1, torch.tensor([[0], [6]]))  # here

    def indexes(self, x):
        return x[:, torch.tensor([-1, 9])]  # here

    explained(gathers, batch(), "Index 6 at [1, 0]")
    explained(indexes, batch(), "Index 9 at [1]", "axis 1")


def test_a_slice_assignment_overwrites_a_saved_result():
    def forward(self, x):
        gates = self.fc(x).sigmoid()
        gates[:, 0] = 0  # here
        return gates

    explained(forward, batch(), "Saved at sigmoid", "gates = self.fc(x).sigmoid()", fc=nn.Linear(6, 3))


def test_a_write_to_a_parameter():
    def forward(self, x):
        self.fc.weight.clamp_(-1, 1)  # here

    explained(forward, batch(), "writes in place to fc.weight", fc=nn.Linear(6, 3))


def test_a_layer_that_returns_a_tuple():
    def forward(self, x):
        return self.fc(self.rnn(x))  # here

    explained(forward, batch(), "got a tuple", "in rnn", rnn=nn.GRU(6, 3), fc=nn.Linear(3, 2))


def test_a_squeeze_that_drops_the_batch():
    def forward(self, x):
        return x.squeeze().softmax(1)  # here

    explained(forward, batch(1), "axis 1", "result of squeeze", "[6]")


def test_binary_cross_entropy_on_the_wrong_things():
    def forward(self, x):
        return F.binary_cross_entropy(x, torch.ones(8, 6))  # here

    explained(forward, batch(), "takes probabilities")
    explained(forward, torch.rand(8, 1), "[8, 1] and [8, 6]")


def test_attention_of_the_wrong_width():
    report = check(nn.TransformerEncoderLayer(8, 2), torch.randn(2, 3, 6))
    named(report, "exception", "self_attn expects 8 features", marked=False)


def test_any_other_exception_keeps_its_message():
    def forward(self, x):
        return {}["key"]  # here

    explained(forward, batch(), "KeyError: 'key'")


def test_a_failure_on_a_guessed_input_is_not_the_users_bug(debug):
    driver = debug(mlp(5, 2), batch(), guessed=True)
    finding = driver.finish()["finding"]
    assert finding["severity"] == "note"
    assert finding["message"].startswith("On a guessed input") and "-i" in finding["hint"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x.masked_fill(torch.ones(8, 6).triu(1), 0),
        lambda self, x: x.double().masked_fill_(torch.ones(8, 6).triu(1), 0),
        lambda self, x: x.masked_fill(mask=torch.ones(8, 6).triu(1).long(), value=0),
        lambda self, x: torch.where(torch.ones(8, 6).triu(1), x, 0.0),
        lambda self, x: x.masked_select(torch.ones(8, 6).triu(1)),
        lambda self, x: ~torch.ones(8, 6).triu(1),
        lambda self, x: (x > 0) & torch.ones(8, 6).triu(1),
    ],
)
def test_a_mask_that_is_not_bool(forward):
    finding = named(check(net(forward), batch()), "exception", "needs a bool mask", marked=False)
    assert ".bool()" in finding.hint


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda self, x: x.long().mean(), "mean needs floats, but got int64"),
        (lambda self, x: x.long().softmax(1), "softmax needs floats"),
        (lambda self, x: x.long().add_(x), "int64 together with float32"),
        (lambda self, x: F.cross_entropy(x, torch.zeros(8)), "needs int64 indices, but got float32"),
        (lambda self, x: F.mse_loss(x, x[:, :4]), "cannot combine [8, 6] with [8, 4]"),
        (lambda self, x: x.double() + x[:, :4], "cannot combine"),
        (lambda self, x: x.requires_grad_().numpy(), "NumPy cannot take"),
        (lambda self, x: nn.LSTM(6, 2)(x.double()), "float64 together with float32"),
        (lambda self, x: F.binary_cross_entropy(x.sigmoid(), x), "takes probabilities as its target"),
        (lambda self, x: F.cross_entropy(x, torch.zeros(8, 5)), "of one shape, but got [8, 6] and [8, 5]"),
        (lambda self, x: x.__setitem__(0, torch.arange(3)), "RuntimeError: The expanded size"),
        (lambda self, x: x.to_sparse().view(-1), "Error: "),
        (lambda self, x: x.view_as(x[:4]), "cannot make [4, 6]"),
    ],
)
def test_the_operands_say_what_was_wrong(forward, phrase):
    finding = check(net(forward), batch()).findings[0]
    assert finding.kind == "exception" and phrase in finding.message


def test_the_users_own_words_are_not_read():
    def forward(self, x):
        raise RuntimeError("index out of range: dtype, device and nan")  # here

    assert explained(forward, batch(), fc=nn.Linear(6, 2).double()).message.startswith("RuntimeError: index")


@pytest.mark.parametrize(
    "use",
    [
        lambda h, x: torch.cat([h.relu(), x], 1),
        lambda h, x: torch.cat([x, F.linear(h, torch.ones(2, 6))], -1),
        lambda h, x: torch.cat([h, h], 1),
        lambda h, x: torch.cat([h.unsqueeze(1), x], 1),
        lambda h, x: F.binary_cross_entropy_with_logits(h, x),
    ],
)
def test_a_stray_squeeze_is_named_behind_the_op_that_it_breaks(use):
    def forward(self, x):
        return use(self.fc(x).squeeze(), x)

    finding = named(
        check(net(forward, fc=nn.Linear(6, 6)), batch(1)), "exception", "Give squeeze the axis", marked=False
    )
    assert (
        f"squeeze (test_exceptions.py:{forward.__code__.co_firstlineno + 1}), which made [6] from [1, 6]"
        in finding.message
    )


def test_the_op_that_dropped_an_axis_before_a_cat():
    def forward(self, x):
        scores = self.fc(x).squeeze().sigmoid()
        return torch.cat([x, scores], 1)  # here

    explained(forward, batch(), "comes from squeeze", "made [8] from [8, 1]", fc=nn.Linear(6, 1))
