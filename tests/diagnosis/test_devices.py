"""Findings on an accelerator, and on one that has failed or is full."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.diagnosis.programs import batch, check, mlp, named, net, square
from tests.diagnosis.test_examples import EXAMPLES, PREAMBLE


@pytest.mark.parametrize("kind", EXAMPLES)
def test_an_example_gives_its_kind_on_the_accelerator(accelerator, kind, tmp_path):
    file = tmp_path / "example.py"
    file.write_text(PREAMBLE + EXAMPLES[kind])
    with torch.device(accelerator):
        names = runpy.run_path(str(file))
    assert names["x"].device.type == accelerator
    assert names["report"].findings[0].kind == kind, str(names["report"])


def test_numpy_needs_the_cpu(accelerator):
    def forward(self, x):
        return x.numpy()  # here

    named(check(net(forward), batch().to(accelerator)), "exception", "Call .cpu()")


def test_an_index_is_named_though_a_later_op_raised(sim):
    def forward(self, ids):
        hidden = self.words(ids)  # here
        return self.head(hidden)

    model = net(forward, words=nn.Embedding(10, 4), head=nn.Linear(4, 3)).to("sim")
    report = check(model, torch.tensor([[1, 2], [3, 12]]).to("sim"))
    phrases = "embedding failed the device", "Index 12 at [1, 1]", "words.weight has 10 rows", "raised later"
    named(report, "exception", *phrases, module="words")


@pytest.mark.parametrize("record", [False, True])
def test_a_label_that_fails_the_device_in_a_training_run(sim, train, record):
    def script():
        model = mlp(6, 3).to("sim")
        for highest in (2, 3):
            labels = torch.tensor([0, -100, highest, 1]).to("sim")
            loss = F.cross_entropy(model(batch(4).to("sim")), labels)  # here
            loss.backward()

    finding = train(script, record=record)("continue")["stop"]["finding"]
    assert "Label 3 at [2] is out of range" in finding["message"] and finding["source"].endswith("# here")


def test_an_index_in_a_watched_run(sim, train):
    def script():
        model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3)).to("sim")
        model(torch.tensor([1, -1]).to("sim")).sum().backward()

    finding = train(script)("continue")["stop"]["finding"]
    assert "Index -1 at [1]" in finding["message"] and finding["module"] == "0"


@pytest.mark.parametrize("blocking", [False, True])
def test_a_failure_with_no_known_cause(sim, monkeypatch, blocking):
    def forward(self, x):
        h = self.fc(x[:, torch.arange(6).to("sim")])
        sim.poison.value = 1
        return h.tanh()  # here

    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", str(int(blocking)))
    finding = named(check(net(forward, fc=nn.Linear(6, 2)).to("sim"), batch().to("sim")), "exception")
    assert ("uncertain" in finding.message, "CUDA_LAUNCH_BLOCKING=1" in finding.hint) == (not blocking,) * 2
    assert ("tanh" in finding.message) == blocking


def test_memory_that_a_broadcast_asks_for(sim):
    def loss(output):
        return square(output - torch.zeros(2048).to("sim"))  # here

    model, x = mlp(6, 1).to("sim"), batch(2048).to("sim")
    sim.cap.value = sim.used.value + (4 << 20)
    named(check(model, x, loss=loss), "exception", "out of memory on sim:0", "to [2048, 2048], which takes 16 MiB")


@pytest.mark.parametrize(("training", "hint"), [(True, "checkpoint"), (False, "torch.no_grad()")])
def test_the_lines_that_filled_the_device(sim, training, hint):
    def forward(self, x):
        x = self.fc(x)
        for _ in range(20):
            x = x.tanh()  # here
        return x

    model, x = net(forward, fc=nn.Linear(6, 256)).train(training).to("sim"), batch(1024).to("sim")
    sim.cap.value = sim.used.value + (6 << 20)
    named(check(model, x), "exception", "tanh ran out of memory", "MiB from tanh", hint, "batch of about 2")
