"""A NaN's sample and dataset index, against where the bad item was put."""

from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from tdebug.training import batches

pytestmark = pytest.mark.filterwarnings("ignore")
BAD = 37


def data(spoil="input"):
    features, targets = torch.rand(64, 3, 4) + 1, torch.rand(64, 1)
    if spoil == "target":
        targets[BAD] = torch.nan
    else:
        features[BAD, 1, 2] = {"input": torch.nan, "log": -1.0, "sqrt": 0.0}[spoil]
    return TensorDataset(features, targets, torch.arange(64))


class Net(nn.Module):
    """It is as wide as the batch is long."""

    def __init__(self, inside=lambda x: x):
        super().__init__()
        self.gain, self.inside = nn.Parameter(torch.ones(12)), inside
        self.head = nn.Sequential(nn.Linear(12, 8), nn.Linear(8, 1))

    def forward(self, x):
        return self.head(self.inside(x.flatten(1) * self.gain))


@pytest.fixture
def fault(train):
    """The first finding, and the dataset indices of the rows that the model was given."""

    def run(loader, prepare=lambda batch: [batch], model=None, device="cpu"):
        model, used = (model or Net()).to(device), []

        def script():
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for batch in loader() if callable(loader) else loader:
                for x, y, indices in prepare(batch):
                    rows = indices.tolist()
                    used[:] = used if BAD in used else rows
                    nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
                optimizer.step()
                optimizer.zero_grad()

        run.driver = train(script, pause=False)
        return run.driver("where")["stop"]["finding"], used

    return run


@pytest.mark.parametrize(
    ("spoil", "inside"), [("input", nn.Identity()), ("target", nn.Identity()), ("log", torch.log), ("sqrt", torch.sqrt)]
)
def test_a_nan_is_traced_to_its_item(fault, device, spoil, inside):
    finding, used = fault(DataLoader(data(spoil), 8, shuffle=True), model=Net(inside), device=device)
    assert finding["kind"] == ("nonfinite-backward" if spoil == "sqrt" else "nonfinite-forward")
    assert (finding["sample"], finding["dataset_index"]) == (used.index(BAD), BAD)
    assert fault.driver("findings")["findings"][0]["dataset_index"] == BAD
    assert fault.driver.text("findings").count(f"is dataset index {BAD}.") == 1


@pytest.mark.parametrize("options", [{}, {"in_order": False}, {"persistent_workers": True}], ids=str)
def test_through_workers(fault, options):
    loader = DataLoader(data(), 8, shuffle=True, num_workers=2, **options)
    finding, used = fault(lambda: (iter(loader), loader)[1])  # The first epoch is abandoned.
    assert (finding["sample"], finding["dataset_index"]) == (used.index(BAD), BAD)


def reverse(batch):
    return [[part.flip(0) for part in batch]]


def split(batch):
    return zip(*(part.chunk(2) for part in batch))


def normalise(batch):
    return [[(batch[0] - torch.arange(4)) / 3, *batch[1:]]]


def flatten(batch):
    return [[batch[0].view(8, 12).double().float(), *batch[1:]]]


@pytest.mark.parametrize("prepare", [reverse, split, normalise, flatten])
def test_a_script_may_fetch_ahead_and_change_the_batch(fault, prepare):
    loader = DataLoader(list(data()), 8)
    finding, used = fault(lambda: (batch for batch, _ in pairwise(loader)), prepare)
    assert (finding["sample"], finding["dataset_index"]) == (used.index(BAD), BAD)


def mix(batch):
    return [[batch[0].lerp(batch[0].roll(-1, 0), 1e-6), *batch[1:]]]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data())


@pytest.mark.parametrize("case", ["mixed", "reversed and rescaled", "stream", "collated"])
def test_nothing_is_said_where_it_is_not_sure(fault, case):
    collate = (lambda items: torch.utils.data.default_collate(items[::-1])) if case == "collated" else None
    prepare = {"mixed": mix, "reversed and rescaled": lambda batch: normalise(*reverse(batch))}.get(case, lambda b: [b])
    finding, _ = fault(DataLoader(Stream() if case == "stream" else data(), 8, collate_fn=collate), prepare)
    assert finding["sample"] is not None and finding["dataset_index"] is None
    assert ("32, 33, 34, 35, 36, 37, 38, 39" in finding["details"][0]) == (case == "collated")


@pytest.mark.parametrize(
    "inside", [lambda x: x.flip(0).log(), lambda x: x[torch.arange(8).roll(1)].log(), lambda x: (-x).log()]
)
def test_no_sample_is_named_if_the_model_moves_rows_or_spoils_them_all(fault, inside):
    finding, _ = fault(DataLoader(data("log"), 8), model=Net(inside))
    assert (finding["sample"], finding["dataset_index"]) == (None, None)


def test_a_bad_weight_is_no_samples_fault(fault):
    model = Net()
    model.head[0].weight.data[3, 0] = torch.nan
    assert fault(DataLoader(data("log"), 8), model=model)[0]["sample"] is None


def test_a_subset_gives_both_indices(fault):
    finding, _ = fault(DataLoader(Subset(data(), range(30, 62)), 8, shuffle=True))
    assert finding["dataset_index"] == BAD - 30
    assert f"{BAD} in its TensorDataset" in finding["details"][0]


def test_the_dataset_is_asked_for_nothing_more_and_little_is_kept(train, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_LIMIT", 4)
    asked, items = [], data()

    class Counted(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            asked.append(index)
            return items[index]

    def script():
        model = Net()
        for x, _, _ in DataLoader(Counted(), 4):
            model(x).sum().backward()

    run = train(script, pause=False)
    assert run("where")["stop"]["finding"]["dataset_index"] == BAD
    assert asked == list(range(40))
    assert len(run.session.run.batches._held) == 4


def test_a_custom_collate_fn_gets_a_labelled_guess(fault):
    loader = DataLoader(data(), 8, shuffle=True, collate_fn=lambda items: [*map(torch.stack, zip(*items))])
    finding, _ = fault(loader)
    assert finding["dataset_index"] is None and f"It is {BAD}, if collate_fn keeps their order" in finding["details"][0]
