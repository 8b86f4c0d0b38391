"""`profile`, against hand calculation, plain PyTorch and the stand-in's allocator."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sample_models import cnn, gpt
from tdebug.profiling import timing
from tests.support import replies, tdebug, write


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr(timing, "MOST_RUNS", 3)


def by_module(found):
    return {each["module"]: each for each in found["modules"]}


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def encoder():
    return nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)


def attend(_, x):
    return functional.scaled_dot_product_attention(x, x[:, :2, :3], x[:, :2, :3], enable_gqa=True)


def experts(_, x, weights):
    return functional.grouped_mm(x.bfloat16(), weights.bfloat16(), offs=torch.tensor([3, 8], dtype=torch.int32))


ENCODER = 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32) + 4 * 2 * 5 * 5 * 16
FLOPS = {
    "grouped convolution": (lambda: nn.Conv2d(4, 6, 3, groups=2), [(2, 4, 7, 7)], 2 * 2 * 6 * 25 * 2 * 9),
    "transposed convolution": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), [(2, 4, 7)], 2 * 2 * 7 * 4 * 6 * 3),
    "LSTM": (lambda: nn.LSTM(8, 16, 2, bidirectional=True), [(5, 3, 8)], 2 * 15 * 2 * 64 * (8 + 16 + 32 + 16)),
    "projected LSTM": (lambda: nn.LSTM(8, 16, proj_size=4), [(5, 3, 8)], 2 * 15 * (64 * (8 + 4) + 16 * 4)),
    "GRU": (lambda: nn.GRU(8, 16), [(5, 3, 8)], 2 * 15 * 48 * 24),
    "encoder layer": (encoder, [(2, 5, 16)], ENCODER),
    "fused encoder layer": (lambda: encoder().eval().requires_grad_(False), [(2, 5, 16)], ENCODER),
    "grouped heads": (lambda: Apply(attend), [(2, 4, 5, 8)], 4 * 2 * 4 * 5 * 3 * 8),
    "bilinear": (lambda: nn.Bilinear(3, 4, 5), [(2, 3), (2, 4)], 2 * 2 * (60 + 20)),
    "vectors": (lambda: Apply(lambda _, x: x @ x[0] + x[0] @ x[1]), [(3, 4)], 2 * 12 + 2 * 4),
    "none": (
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(True), nn.MaxPool2d(2), nn.Dropout()),
        [(2, 4, 4, 4)],
        0,
    ),
}
if hasattr(functional, "grouped_mm"):
    FLOPS["experts"] = lambda: Apply(experts), [(8, 16), (2, 16, 32)], 2 * 8 * 16 * 32


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", FLOPS)
def test_flops_are_those_of_hand_calculation(debug, name):
    make, shapes, expected = FLOPS[name]
    root = debug(make(), *map(torch.randn, shapes))("profile")["modules"][0]
    assert (root["flops"], root["unknown_ops"]) == (expected, [])


def test_an_op_with_no_formula_is_listed_and_not_counted_as_zero(debug):
    run = debug(nn.Sequential(nn.Linear(4, 4), Apply(lambda _, x: torch.linalg.inv(x))), torch.randn(4, 4))
    found = by_module(run("profile"))
    assert (found["1"]["flops"], found[""]["flops"], found[""]["unknown_ops"]) == (None, 128, ["linalg_inv_ex"])
    assert "at least 128 FLOPs" in run.text("profile") and "not known: linalg_inv_ex" in run.text("profile")


def test_parameters_are_counted_once_and_own_figures_add_up(debug, device):
    model = gpt.GPT().to(device)
    model.tokens.weight = model.head.weight
    model.positions.requires_grad_(False)
    run = debug(model, gpt.example_inputs[0].to(device))
    root, *parts = run("profile")["modules"]
    count = sum(each.numel() for each in model.parameters())
    assert (root["parameters"], root["frozen"]) == (count, model.positions.weight.numel())
    assert run.debuggee.status.model.parameters == count
    assert [each["module"] for each in parts if each["tied"]] == ["tokens", "head"]
    for figure in ("parameters", "flops", "saved_bytes"):
        assert sum(each["own"][figure] for each in [root, *parts]) == root[figure] > 0


def test_a_container_adds_up_its_children_and_a_shared_module_is_charged_to_each_caller(debug):
    shared = nn.Linear(4, 4)
    blocks = nn.ModuleList(nn.Sequential(shared, nn.Tanh()) for _ in range(2))
    model = Apply(lambda self, x: self.blocks[1](self.blocks[0](x)), blocks=blocks)
    found = by_module(debug(model, torch.randn(3, 4))("profile"))
    figures = {path: (found[path]["calls"], found[path]["flops"]) for path in ("blocks", "blocks.0", "blocks.0.0")}
    assert figures == {"blocks": (0, 192), "blocks.0": (1, 96), "blocks.0.0": (2, 192)}
    assert found["blocks.0.0"]["output_bytes"] == 2 * 48


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_checkpointing_and_a_discarded_branch_do_not_keep_is_not_saved(debug, reentrant):
    def forward(self, x):
        self.unused(x * 2)
        return checkpoint(self.block, self.first(x), use_reentrant=reentrant)

    block = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))
    model = Apply(forward, unused=nn.Linear(4, 4), first=nn.Linear(4, 8), block=block)
    found = by_module(debug(model, torch.randn(2, 4))("profile"))
    assert [found[path]["saved_bytes"] for path in ("unused", "first", "block", "")] == [0, 32, 0, 32 + 64]
    assert found["block"]["calls"] == 1 and all(each.grad is None for each in model.parameters())


def test_time_goes_to_the_module_that_takes_it_by_the_device_s_own_clock(debug, sim, monkeypatch):
    """Only the device's clock moves, as when every launch returns at once."""
    now = [0.0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = now[0]

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            now[0] += 3
            return x * 2

        @staticmethod
        def backward(context, gradient):
            now[0] += 5
            return gradient * 2

    monkeypatch.setattr(sim.module, "Event", Event, raising=False)
    monkeypatch.setattr(sim.module, "current_stream", lambda device: None, raising=False)
    inner = Apply(lambda self, x: Kernel.apply(self.slow(x)), slow=Apply(lambda _, x: Kernel.apply(x)))
    found = by_module(debug(nn.Sequential(nn.Linear(4, 4), inner).to("sim"), torch.randn(2, 4).to("sim"))("profile"))
    times = {path: (each["forward_s"], each["backward_s"], each["own"]["forward_s"]) for path, each in found.items()}
    assert times == {"": (6, 10, 0), "0": (0, 0, 0), "1": (6, 10, 3), "1.slow": (3, 5, 3)}


def test_with_no_events_each_mark_waits_for_the_device(debug, sim, monkeypatch):
    queued, now = [], [0.0]

    def synchronize(device=None):
        now[0] += sum(queued)
        queued.clear()

    run = debug(nn.Sequential(nn.Tanh(), Apply(lambda _, x: queued.append(7) or x)), torch.ones(2).to("sim"))
    monkeypatch.setattr(sim.module, "synchronize", synchronize)
    monkeypatch.setattr("tdebug.tensors.devices.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    assert [each["forward_s"] for each in run("profile")["modules"]] == pytest.approx([7, 0, 7], abs=0.01)


def wide():
    return nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 512)), torch.randn(4, 512)


def tied():
    model = nn.Sequential(nn.Embedding(4000, 64), nn.LayerNorm(64), nn.Linear(64, 4000, bias=False))
    model[2].weight = model[0].weight
    return model, torch.randint(4000, (2, 4))


def residual():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
    return Apply(lambda self, x: (y := self.layers[0](x)) + self.layers[1](y), layers=layers), torch.randn(4096, 64)


@pytest.mark.parametrize(
    "make",
    [wide, tied, residual, lambda: (gpt.GPT(), *gpt.example_inputs), lambda: (cnn.ShapeNet(), *cnn.example_inputs)],
)
def test_the_peak_is_the_allocator_s(debug, sim, make):
    model, x = make()
    start = sim.used.value
    model, x = copy.deepcopy(model).to("sim"), x.to("sim")
    sim.reset()
    output = model(x)
    output.square().mean().backward()
    expected = sim.peak.value - start
    run = debug(model, x, loss_fn=lambda out: out.square().mean())
    found = run("profile")
    assert found["peak_bytes"] == pytest.approx(expected, rel=0.1) and max(found["memory"]) == found["peak_bytes"]


def test_profiling_changes_no_bit_of_a_run_and_counts_the_optimizer(train, device):
    def fit(results):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        model[0].weight.register_hook(lambda gradient: results.append("hook"))
        for _ in range(3):
            model(torch.randn(6, 4).to(device)).square().mean().backward()
            optimizer.step()
        results += [each.tolist() for each in model.state_dict().values()]

    plain, debugged, states = [], [], []
    fit(plain)
    run = train(lambda: fit(debugged))
    for move in (["break 1"], ["continue"], ["break --backward 3", "continue"], ["continue"]):
        states.append(run(*move, "profile")["peak"]["optimizer"])
    run("delete")
    while run("continue")["stop"]["reason"] != "exit":
        pass
    assert debugged == plain and states == pytest.approx([2 * 4 * 74] * 4, abs=24)


def test_a_model_that_writes_to_its_weights_is_refused_before_it_does(train):
    model = nn.Embedding(4, 4, max_norm=0.1)
    before = model.weight.tolist()
    run = train(lambda: model(torch.arange(4)))
    assert "embedding_renorm_" in run.error("profile") and model.weight.tolist() == before


def test_sorting_folding_and_ranking(debug):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 9), nn.Linear(9, 9)), nn.Linear(9, 3))
    run = debug(model, torch.randn(1, 2))
    assert [*by_module(run("profile --sort flops"))] == ["", "1", "1.1", "1.0", "2", "0"]
    assert [*by_module(run("profile --sort params --depth 1"))] == ["", "1", "2", "0"]
    assert [*by_module(run("profile --own --sort flops"))][:3] == ["1.1", "2", "1.0"]
    assert "no column" in run.error("profile --sort colour")


def test_a_model_that_is_too_large_is_sized_on_meta(tmp_path):
    source = """
        from torch import nn

        class Giant(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(*(nn.Linear(2**17, 2**17) for _ in range(64)))

            def forward(self, x):
                return self.layers(x)
    """
    (found,) = replies(tdebug("profile", write(tmp_path / "giant.py", source), "-i", f"3x{2**17}", "--json"))
    root, count = found["modules"][0], 64 * (2**34 + 2**17)
    assert (root["parameters"], root["flops"], root["forward_s"]) == (count, 64 * 6 * 2**34, None)
    assert found["version"] == 1 and found["peak_bytes"] == pytest.approx(8 * count, rel=1e-3)


def test_the_command_line_makes_lazy_parameters_and_asks_the_allocator(tmp_path):
    source = "import torch\nmodel = torch.nn.LazyLinear(512)\nexample_inputs = torch.randn(64, 256)\n"
    done = tdebug("profile", write(tmp_path / "lazy.py", source), "--json")
    (found,) = replies(done)
    assert (found["modules"][0]["parameters"], done.returncode, done.stderr) == (257 * 512, 0, "")
    assert found["allocator_peak_bytes"] == pytest.approx(found["peak_bytes"], rel=0.05)
