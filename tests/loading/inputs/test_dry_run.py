"""Trying inputs on an accelerator."""

import torch

WIDE = """
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(512, 512) for _ in range(8)))
"""


def test_guessing_does_not_copy_the_weights_on_the_device(folder, sim):
    folder.write(WIDE)
    before = sim.used.value
    loaded = folder.load(device="sim")
    assert loaded.args[0].shape == (2, 512)
    assert sim.peak.value - before < 1.05 * sum(parameter.nbytes for parameter in loaded.model.parameters())


def test_guessing_leaves_weights_buffers_and_generators_as_they_were(folder, device):
    folder.write("""
        class Net(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Linear(7, 3), nn.BatchNorm1d(3), nn.Dropout())
            def forward(self, x):
                self[0].weight.data.mul_(2)
                with torch.no_grad():
                    self[0].bias += 1
                return super().forward(x)
        """)
    results = []
    for inputs in ([], ["2x7"]):
        loaded = folder.load(device=device, inputs=inputs)
        state = {key: value.cpu().clone() for key, value in loaded.model.state_dict().items()}
        results.append((state, loaded.model[0].bias._version, loaded.model(*loaded.args).detach().cpu()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_full_device_is_not_blamed_on_the_guess(folder, sim):
    folder.write("""
        class Net(nn.Linear):
            def __init__(self): super().__init__(5, 2)
            def forward(self, x): return super().forward(x).repeat(2**20, 1)
        """)
    sim.cap.value = sim.used.value + 2**20
    refusal = folder.refusal(device="sim")
    assert "not enough free memory" in str(refusal) and "Could not guess" not in str(refusal)
    assert refusal.question.blanks[0].suggestion == "2x5"
    assert "inputs do not fit" in str(folder.refusal(device="sim", inputs=["999999x5"]))


def test_the_files_own_input_is_kept_on_a_full_device(folder, sim):
    folder.write("""
        class Net(nn.Linear):
            example_input_array = torch.ones(9, 5)
            def forward(self, x): return super().forward(x).repeat(2**20, 1)
        """)
    sim.cap.value = sim.used.value + 2**20
    assert folder.load(device="sim", arguments=["in_features=5", "out_features=2"]).args[0].shape == (9, 5)


def test_an_index_out_of_range_does_not_fail_the_device(folder, sim):
    folder.write("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.table = nn.Linear(4, 4), nn.Embedding(3, 4)
            def forward(self, x):
                return self.first(self.table((9 * x).long()))
        """)
    assert folder.load(device="sim").args[0].dtype == torch.int64
    assert not sim.poison.value


def test_a_guess_that_fails_the_device_ends_the_search(folder, sim):
    folder.write("def pick(x):\n    return x.index_select(0, torch.tensor([99], device=x.device))")
    assert "The device failed" in str(folder.refusal(device="sim"))


def test_a_model_that_the_host_cannot_copy_is_tried_on_meta(folder, monkeypatch):
    folder.write(WIDE)
    monkeypatch.setattr("tdebug.tensors.devices.free_host_memory", lambda: 2**23)
    loaded = folder.load()
    assert loaded.model(*loaded.args).shape == (2, 512)
