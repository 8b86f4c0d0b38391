"""Two whole runs, with a known difference planted in one of them."""

import copy
import os
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from tdebug.diff import compare_steps
from tdebug.protocol.options import Refusal
from tdebug.recording import tdb
from tdebug.render import two_runs
from tdebug.render.text import TerminalStyle
from tdebug.training import fingerprints

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 16


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 3))
        self.after = lambda out: out

    def forward(self, x):
        return self.after(self.layers(x))


def script(before=lambda s: None, device="cpu", steps=range(STEPS), every=1, dropout=0.2, seed=0):
    """`before` is given the script's variables as each step begins."""
    s = SimpleNamespace(loss_of=nn.functional.cross_entropy)

    def run():
        random.seed()
        numpy.random.seed()
        torch.manual_seed(99)
        inputs, labels = torch.randn(64, 8, 4), torch.randint(3, (64, 8))
        torch.manual_seed(seed)
        s.model = Net(dropout).to(device)
        s.optimizer = torch.optim.Adam(s.model.parameters(), 0.01, foreach=False)
        for s.step in steps:
            s.x, s.y = inputs[s.step].to(device), labels[s.step].to(device)
            before(s)
            s.loss_of(s.model(s.x), s.y).backward()
            if (s.step + 1) % every == 0:
                s.optimizer.step()
                s.optimizer.zero_grad()

    run.variables = s
    return run


def at(step, change):
    return lambda s: s.step == step and change(s)


@pytest.fixture
def saved(train, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "_exit", os._exit)

    def save(function, pause=False, **options):
        run = train(function, save=str(tmp_path / "run.tdb"), pause=pause, **options)
        assert run("continue" if pause else "where")["stop"]["reason"] == "exit"
        run.close()
        return tdb.load(str(tmp_path / "run.tdb"), 0).scene

    return save


def compared(a, b):
    comparison = compare_steps(a, b).comparison
    lines = two_runs.verdict(comparison, comparison.runs, 1000)
    drawn = two_runs.curves(comparison, comparison.runs, 78, 16, TerminalStyle())
    assert len(drawn) <= 16 and max(line.cell_len for line in drawn) <= 78
    first = comparison.first_divergence
    place = first and (first.step, first.cause, first.tensor)
    return SimpleNamespace(runs=comparison.runs, place=place, text="\n".join(line.plain for line in lines))


def nudge(tensor):
    flat = tensor.data.view(-1)
    flat[:1] = flat[:1].cpu().nextafter(torch.tensor(9.0)).to(flat.device)


def evaluate(s):
    s.model.eval()
    s.model(s.x + 1)
    with torch.no_grad():
        s.model(s.x + 2)
    s.model.train()


CHANGES = {
    "an input": (lambda s: nudge(s.x), (7, "data", "inputs")),
    "a label": (lambda s: setattr(s, "y", (s.y + 1) % 3), (7, "data", "targets")),
    "a weight": (lambda s: nudge(s.model.layers[3].bias), (7, "weights", "parameters")),
    "a buffer": (lambda s: nudge(s.model.layers[1].running_var), (7, "weights", "buffers")),
    "a draw": (lambda s: torch.rand(1, device=s.x.device), (7, "random", "random")),
    "forward": (lambda s: setattr(s.model, "after", lambda out: out * 1.01), (7, "computation", "loss")),
    "backward": (lambda s: s.model.layers[0].bias.register_hook(torch.neg), (7, "computation", "gradients")),
    "the rate": (lambda s: s.optimizer.param_groups[0].update(lr=0.02), (8, "weights", "parameters")),
    "an evaluation": (evaluate, None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_names_the_step_and_what_differed_first(saved, device, name):
    change, place = CHANGES[name]
    found = compared(saved(script(device=device)), saved(script(at(7, change), device)))
    assert (found.place, found.runs.verdict) == (place, "diverges" if place else "same")
    assert ("0.01 in A and 0.02 in B" in found.text) == (name == "the rate")


@pytest.mark.parametrize("options", [{"pause": True}, {"record": True}], ids=str)
def test_how_a_run_was_debugged_does_not_show(saved, device, options):
    def weighted(out, y):
        return (nn.functional.cross_entropy(out, y, reduction="none") * out.detach().amax(1) * y.float()).mean()

    def before(s):
        s.loss_of = weighted

    found = compared(saved(script(before, device)), saved(script(before, device), **options))
    assert found.text == f"✓ The runs match at steps 0 to {STEPS - 1}: the same data, weights, loss and gradients."


def test_it_changes_no_bit_and_waits_no_more(saved, train, sim):
    plain, watched, fingerprinted = (script(device="sim") for _ in range(3))
    plain()
    counts = []
    for function, start in ((watched, lambda each: train(each, pause=False).close()), (fingerprinted, saved)):
        marks = []
        function.variables.loss_of = lambda *given, marks=marks: (
            marks.append(sim.reads.value),
            nn.functional.cross_entropy(*given),
        )[1]
        start(function)
        counts.append(marks[-1] - marks[0])
    assert counts[0] == counts[1]
    states = (each.variables.model.state_dict().values() for each in (plain, fingerprinted))
    assert all(first.cpu().equal(second.cpu()) for first, second in zip(*states))


def test_another_seed_shows_from_the_start(saved):
    found = compared(saved(script()), saved(script(seed=1)))
    assert (found.place, found.runs.causes) == ((0, "weights", "parameters"), ["weights", "random"])


def test_a_random_state_counts_from_where_it_drifted_but_only_if_it_has_an_effect(saved):
    def noisy(s):
        s.x = s.x + torch.randn(8, 4) if s.step == 11 else s.x

    def drifting(s):
        return at(4, lambda _: torch.rand(1))(s), noisy(s)

    a, b = (saved(script(each, dropout=0)) for each in (noisy, drifting))
    assert compared(a, b).place == (4, "random", "random") and "inputs differ at step 11" in compared(a, b).text
    a, b = (saved(script(each, dropout=0, steps=range(10))) for each in (noisy, drifting))
    assert compared(a, b).runs.verdict == "same"


def test_an_unseeded_generator_is_blamed_only_where_it_is_first_used(saved):
    def jitter(s):
        s.model.after = lambda out: out * (1 + random.random())

    assert compared(*(saved(script(at(3, jitter))) for _ in "ab")).place == (3, "random", "random")

    def idle(gain):
        return lambda s: setattr(s.model, "after", lambda out: (random.random(), out * (gain if s.step > 4 else 1))[1])

    assert compared(saved(script(idle(1))), saved(script(idle(1)))).runs.verdict == "same"
    assert compared(saved(script(idle(1))), saved(script(idle(2)))).place == (5, None, "loss")


@pytest.mark.parametrize(
    ("forgotten", "every", "place"),
    [
        (None, 1, None),
        (None, 4, None),
        ("optimizer", 1, (9, "weights", "parameters")),
        ("random", 1, (8, "random", "random")),
        ("buffers", 1, (8, "weights", "buffers")),
        ("position", 1, (8, "data", "inputs")),
    ],
)
def test_a_resumed_run_is_lined_up_by_its_weights(saved, forgotten, every, place):
    kept = {}

    def keep(s):
        kept.update(copy.deepcopy({"model": s.model.state_dict(), "optimizer": s.optimizer.state_dict()}))
        kept["random"] = torch.get_rng_state()

    def resume(s):
        state = {name: each for name, each in kept["model"].items() if forgotten != "buffers" or "running" not in name}
        s.model.load_state_dict(state, strict=False)
        if forgotten != "optimizer":
            s.optimizer.load_state_dict(kept["optimizer"])
        if forgotten != "random":
            torch.set_rng_state(kept["random"])

    whole, first = saved(script(at(8, keep), every=every)), 0 if forgotten == "position" else 8
    resumed = saved(script(at(first, resume), steps=range(first, first + 8), every=every, seed=5))
    found, reverse = compared(whole, resumed), compared(resumed, whole)
    assert (found.place, found.runs.offset, found.runs.first, found.runs.last) == (place, 8, 8, 15)
    assert (reverse.place, reverse.runs.offset) == (place and (place[0] - 8, *place[1:]), -8)
    assert found.runs.losses["B"][0][0] == 8 and "guess" not in found.text


def test_the_ends_of_the_runs(saved):
    whole = saved(script())
    assert "A goes on for 6 more steps" in compared(whole, saved(script(steps=range(10)))).text
    last = saved(script(at(STEPS - 1, CHANGES["the rate"][0])))
    assert compared(whole, last).place == (STEPS, "weights", "parameters")
    half = script(steps=range(8))
    first = saved(half)
    rest = saved(
        script(at(8, lambda s: s.model.load_state_dict(half.variables.model.state_dict())), steps=range(8, 12))
    )
    found = compared(first, rest)
    assert found.runs.verdict == "unknown" and "no step in common" in found.text


def test_a_step_without_a_fingerprint_is_never_said_to_match(saved, monkeypatch):
    plain, real = saved(script()), fingerprints.fingerprint

    def refuse(tensors):
        raise Refusal("there is not enough free memory to read it")

    def full(s):
        monkeypatch.setattr(fingerprints, "fingerprint", refuse if s.step in (5, 6) else real)

    assert compared(plain, saved(script(full))).runs.verdict == "unknown"
    found = compared(
        plain, saved(script(lambda s: (full(s), at(5, CHANGES["an input"][0])(s), at(5, CHANGES["a label"][0])(s))))
    )
    assert found.place == (7, None, "parameters") and "step 7 or before: 2 steps, from step 5" in found.text


def test_runs_that_both_outlast_their_fingerprints_are_not_said_to_match(saved, monkeypatch):
    monkeypatch.setattr(fingerprints, "STEP_LIMIT", 10)
    assert compared(saved(script()), saved(script())).runs.verdict == "unknown"


def test_a_loss_that_was_not_traced_is_not_blamed_on_the_computation(saved):
    class Squared(torch.autograd.Function):
        forward = staticmethod(
            lambda context, out: torch.from_numpy(numpy.square(out.detach().numpy()).sum(keepdims=True))
        )
        backward = staticmethod(lambda context, gradient: gradient.expand(8, 3))

    def changed(s):
        s.loss_of = lambda out, y: Squared.apply(out + y[:, None])
        s.y = s.y + (s.step == 3 and other)

    other = False
    a = saved(script(changed))
    other = True
    step, cause, _ = compared(a, saved(script(changed))).place
    assert (step, cause in ("data", None)) == (3, True)


def test_a_gan_and_a_script_of_bare_tensors(saved):
    def gan(shift):
        def run():
            torch.manual_seed(0)
            generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
            first, second = (torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator))
            for turn in range(6):
                fake = generator(torch.randn(4, 2))
                first.zero_grad()
                (critic(fake.detach()) - critic(torch.ones(4, 2) + shift * (turn == 3))).mean().backward()
                first.step()
                second.zero_grad()
                (-critic(fake)).mean().backward()
                second.step()

        return run

    def bare(shift):
        def run():
            weight = torch.ones(3, requires_grad=True)
            for step in range(6):
                (weight * (torch.arange(3.0) + shift * (step == 4))).square().sum().backward()
                weight.data -= 0.01 * weight.grad

        return run

    for make, place in ((gan, (6, "data", "inputs")), (bare, (4, "data", "targets"))):
        plain = saved(make(0))
        assert compared(plain, saved(make(0))).runs.verdict == "same"
        assert compared(plain, saved(make(1))).place == place


@pytest.mark.parametrize("kind", ["compiled", "compiled step", "sparse", "lazy", "closure", "scaled", "teacher"])
def test_other_kinds_of_loop(saved, kind):
    def make(shift):
        def run():
            torch.manual_seed(0)
            torch.compiler.reset()
            last = nn.LazyLinear(1) if kind == "lazy" else nn.Linear(4, 1)
            model = nn.Sequential(nn.Embedding(9, 4, sparse=kind == "sparse"), last)
            teacher, scaler = nn.Embedding(9, 1), torch.amp.GradScaler("cpu", enabled=kind == "scaled")
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            called = torch.compile(model, backend="aot_eager") if kind == "compiled" else model

            def loss_of(x):
                with torch.autocast("cpu", enabled=kind == "scaled"):
                    out = called(x)
                with torch.no_grad():
                    wanted = teacher(x) if kind == "teacher" else x[:, None] / 9
                return (out - wanted).square().mean()

            forward = torch.compile(loss_of, backend="aot_eager") if kind == "compiled step" else loss_of
            for step in range(6):
                x = torch.arange(4) + shift * (step == 3)

                def closure(x=x):
                    optimizer.zero_grad()
                    scaler.scale(forward(x)).backward()

                optimizer.step(closure) if kind == "closure" else (closure(), scaler.step(optimizer), scaler.update())

        return run

    plain = saved(make(0))
    same, changed = compared(plain, saved(make(0))), compared(plain, saved(make(1)))
    if kind == "compiled step":
        assert "the same weights, loss and gradients." in same.text and changed.place == (3, None, "loss")
    else:
        assert (same.runs.verdict, changed.place) == ("same", (3, "data", "inputs"))
