"""`skipstep` and `rollback`, against plain PyTorch that does the same by hand."""

import copy

import pytest
import torch
from torch import nn

from tdebug.protocol.timeline import Mark
from tdebug.recording import tdb
from tdebug.training.timeline import Timeline
from tests.training.trainers import Trainer, assert_same_bits, plainly

pytestmark = pytest.mark.filterwarnings("ignore")


class Counting(torch.optim.Optimizer):
    """It counts its steps in its groups, and decays even a weight that has no gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for each in group["params"]:
                self.state[each].setdefault("sum", torch.zeros_like(each)).add_(each.grad)
                each.mul_(0.99).sub_(group["lr"] / group["count"] * self.state[each]["sum"])


LOOPS = {
    "plain": {},
    "scaled": {"scaled": True},
    "accumulated": {"accumulate": 2},
    "closure": {"closure": True},
    "own optimizer": {"make_optimizer": Counting},
}


def loop_findings(driver):
    return [each.kind for each in driver.session.run.findings.all()]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("command", "rollback"), [("skipstep", None), ("rollback 5", 4), ("rollback 0", 0)])
def test_the_run_goes_on_as_if_the_script_had_done_it(train, device, loop, command, rollback):
    plain = plainly(device=device, at=10, rollback=rollback, **LOOPS[loop])
    trainer = Trainer(device=device, **LOOPS[loop])
    driver = train(trainer, keep_every=4)
    driver("break drop if step == 10", "continue", "rewind 8", command)
    assert driver.finish()["status"] == 0 and not loop_findings(driver)
    assert_same_bits(trainer.end, plain.end)
    assert driver("timeline loss")["timeline"]["marks"] == [
        {"step": 10, "kind": command.split()[0], "target": rollback}
    ]


@pytest.mark.parametrize("loop", LOOPS)
def test_rollback_after_a_nan(train, device, loop):
    plain = plainly(device=device, poison=10, at=10, rollback=8, **LOOPS[loop])
    trainer = Trainer(device=device, poison=10, **LOOPS[loop])
    driver = train(trainer, keep_every=4, pause=False)
    assert driver("where")["stop"]["remedies"] == {"skip": True, "rollback": 8, "urgent": True}
    assert "rollback 8 carries on" in driver.text("rewind now")
    assert "remedies" not in driver("rollback 8", "where")["stop"]
    assert driver("continue")["stop"]["reason"] == "exit"
    assert_same_bits(trainer.end, plain.end)
    assert all(each.isfinite().all() for each in trainer.end[0].values())


@pytest.mark.parametrize("loop", LOOPS)
def test_skipstep_after_a_nan(train, device, loop):
    """With a scaler, which skips by itself, no later update is dropped in its place."""
    plain = plainly(device=device, poison=10, at=10, **LOOPS[loop])
    trainer = Trainer(device=device, poison=10, **LOOPS[loop])
    driver = train(trainer, pause=False)
    assert "norm.running_mean holds a NaN" in driver("skipstep")["text"]
    assert driver("continue")["stop"]["reason"] == "exit"
    assert_same_bits(trainer.end, plain.end)


def test_after_a_bad_update_only_rollback_helps(train, device):
    model, losses = nn.Linear(4, 1).to(device), []
    start = copy.deepcopy(model.state_dict())

    def script():
        optimizer = torch.optim.SGD(model.parameters(), 0.0, foreach=False)
        for step in range(8):
            optimizer.param_groups[0]["lr"] = torch.inf if step == 5 else 0.0
            optimizer.zero_grad()
            losses.append(model(torch.randn(8, 4).to(device)).square().mean())
            losses[-1].backward()
            optimizer.step()

    driver = train(script, keep_every=2, pause=False)
    stop = driver("where")["stop"]
    assert stop["finding"]["kind"] == "nonfinite-update" and stop["remedies"] == {
        "skip": False,
        "rollback": 4,
        "urgent": True,
    }
    assert "already holds a NaN or Inf" in driver.error("skipstep")
    assert driver("rollback 4", "continue")["stop"]["reason"] == "exit"
    assert_same_bits(model.state_dict(), start)


def test_two_optimizers_are_one_update_but_a_gans_are_two(train):
    def script(gan, dropped=()):
        torch.manual_seed(1)
        models = script.models = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
        maker, critic = models
        first, second = (torch.optim.Adam(each.parameters(), 0.1) for each in (critic, maker))
        start = copy.deepcopy([each.state_dict() for each in (models, first, second)])
        for turn in range(5):
            models.zero_grad()
            fake = maker(torch.randn(8, 4))
            critic(fake.detach() if gan else fake).square().mean().backward()
            if turn != 3 or "first" not in dropped:
                first.step()
            if gan:
                critic(fake).mean().backward()
            if turn != 3 or "second" not in dropped:
                second.step()
            for owner, state in zip((models, first, second), start) if turn == 3 and "state" in dropped else ():
                owner.load_state_dict(state)

    cases = [
        (False, "skipstep", "first second"),
        (True, "skipstep", "first"),
        (True, "rollback 0", "first second state"),
    ]
    for gan, command, dropped in cases:
        script(gan, dropped.split())
        wanted = script.models.state_dict()
        driver = train(lambda gan=gan: script(gan))
        driver(f"break --backward Linear if step == {6 if gan else 3}", "continue", command)
        driver.finish()
        assert_same_bits(script.models.state_dict(), wanted)
        driver.close()


def test_lbfgs_can_be_rolled_back_but_not_skipped_in_mid_search(train):
    model, after = nn.Linear(4, 1), []
    start, data = copy.deepcopy(model.state_dict()), torch.randn(32, 4)

    def script():
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = (model(data) - 1).square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
            after.append(copy.deepcopy(model.state_dict()))

    driver = train(script)
    driver("break Linear if step == 4", "continue")
    assert "LBFGS has already moved" in driver.error("skipstep")
    driver("rollback 0")
    driver.finish()
    assert_same_bits(after[1:], [start, after[0]])


def test_what_cannot_be_exact_is_refused(train):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

    def script():
        for step in range(9):
            model(torch.randn(8, 4)).square().mean().backward()
            if step == 2:
                optimizer = torch.optim.SGD(model[0].parameters(), 0.01)
            if step == 5:
                optimizer.add_param_group({"params": model[1].parameters()})
            if step >= 2:
                optimizer.step()
            model.zero_grad()

    driver = train(script, keep_every=2)
    assert all("no torch.optim optimizer" in driver.error(line) for line in ("skipstep", "rollback 0"))
    driver("tbreak Sequential if step == 7", "continue")
    assert "SGD was built after it" in driver.error("rollback 1")
    assert "given other parameters" in driver.error("rollback 4")
    assert "write rollback STEP" in driver.error("rollback now")
    assert not driver("timeline loss")["timeline"]["marks"]
    driver.finish()
    assert "has ended" in driver.error("rollback 6")


def test_marks_are_drawn_and_saved(train, tmp_path):
    driver = train(Trainer(), keep_every=4)
    driver("tbreak Tied if step == 5", "continue", "skipstep", "tbreak Tied if step == 9", "continue", "rollback 4")
    driver.finish()
    text = driver.text("timeline")
    assert text.count("◆") == 5 and "∅ step 5 skipped" in text and "◀ step 9 rolled back to 4" in text
    driver(f"save {tmp_path / 'run.tdb'}")
    timeline = Timeline()
    timeline.restore(tdb.load(tmp_path / "run.tdb", 1 << 28).scene)
    assert timeline.marks == [Mark(5, "skipstep"), Mark(9, "rollback", 4)]
