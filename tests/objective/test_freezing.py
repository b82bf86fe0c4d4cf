"""Data of every form is drawn once, within limits."""

import itertools
import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import basinscope as bs
from basinscope.batches import freezing, frozen, streams
from basinscope.objective import batchnorm
from basinscope.objective.landscape import landscape_of
from tests.cases import CASES
from tests.oracles import plain_loss


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.double().numpy(), y.int().numpy()),
    "labels in a list": lambda x, y: (x, y.tolist()),
    "columns": lambda x, y: {"image": x, "label": y},
    "dataset": TensorDataset,
    "stream of examples": lambda x, y: Stream(list(zip(x, y, strict=True))),
    "stream of batches": lambda x, y: Stream(list(zip(x.split(5), y.split(5), strict=True))),
    "shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), 5, shuffle=True),
    "generator": lambda x, y: (pair for pair in zip(x.split(7), y.split(7), strict=True)),
    "dict batches": lambda x, y: [
        {"input": x[:9], "labels": y[:9]},
        {"input": x[9:], "labels": y[9:]},
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_loss(form):
    case = CASES["mlp"]()
    expected = plain_loss(case)
    objective = bs.Objective(case.model, case.loss, FORMS[form](case.inputs, case.targets))
    case.inputs.zero_()
    assert float(objective.evaluate().loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_examples_takes_a_seeded_subset(form):
    case = CASES["mlp"]()

    def drawn(seed):
        data = FORMS[form](case.inputs, case.targets)
        result = bs.Objective(case.model, case.loss, data, examples=10, seed=seed).evaluate()
        assert result.attrs["examples"] == 10
        return float(result.loss)

    assert drawn(0) == drawn(0) != drawn(1)


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(5) + np.random.rand() + random.random(), index % 3


def test_augmentation_and_shuffling_follow_the_seed_alone():
    case, generator = CASES["mlp"](), torch.Generator().manual_seed(5)
    loader = DataLoader(Augmented(), 4, shuffle=True, generator=generator)
    state = generator.get_state()
    first = bs.Objective(case.model, case.loss, loader).evaluate()
    torch.rand(1), np.random.rand(), random.random()
    assert bs.Objective(case.model, case.loss, loader).evaluate().identical(first)
    assert torch.equal(generator.get_state(), state)


def test_a_subset_of_a_loader_reads_only_what_it_needs():
    read = []

    class Huge(Dataset):
        def __len__(self):
            return 50_000

        def __getitem__(self, index):
            read.append(index)
            return torch.ones(5), 0

    case = CASES["mlp"]()
    bs.Objective(case.model, case.loss, DataLoader(Huge(), 8), examples=20)
    assert len(read) == 20
    assert max(read) > 25_000


def test_endless_data_needs_examples(monkeypatch):
    monkeypatch.setattr(freezing, "MAX_EXAMPLES", 1000)
    case = CASES["mlp"]()
    with pytest.raises(bs.BasinscopeError, match="Pass examples="):
        bs.Objective(case.model, case.loss, itertools.cycle(case.loader()))
    monkeypatch.setattr(streams, "ENDLESS_BATCHES", 300)
    endless = itertools.cycle(case.loader())
    with pytest.warns(bs.BasinscopeWarning, match="taken to be endless"):
        assert bs.Objective(case.model, case.loss, endless, examples=50).examples == 50


def numbered(rows):
    return torch.as_tensor(rows, dtype=torch.float32).reshape(-1, 1), torch.zeros(len(rows), 1)


def drawn_from(data, examples, seed=0):
    options = {"examples": examples, "seed": seed, "batch_size": None, "dtype": torch.float32}
    return torch.cat([x for x, _ in freezing.freeze(data, "data", **options).cut()]).flatten()


def test_an_endless_stream_that_drifts_is_refused(monkeypatch):
    monkeypatch.setattr(streams, "ENDLESS_SECONDS", 0)
    with pytest.raises(bs.BasinscopeError, match="change along the way"):
        drawn_from((numbered([row]) for row in itertools.count()), 20)


@pytest.mark.filterwarnings("ignore:.*taken to be endless")
@pytest.mark.parametrize("kind", ["endless", "finite", "endless in sorted epochs"])
def test_only_a_stream_that_cannot_end_or_be_sorted_is_left_early(kind, monkeypatch):
    monkeypatch.setattr(streams, "_EARLY_BATCHES", 50)
    monkeypatch.setattr(streams, "ENDLESS_BATCHES", 4000)
    read = []

    def epoch():
        for number in range(200):
            read.append(number)
            labels = torch.full((2,), number // 100) if "sorted" in kind else torch.rand(2)
            yield torch.randn(2, 1), labels

    def endless():
        while True:
            yield from epoch()

    drawn_from(epoch() if kind == "finite" else endless(), 4)
    assert len(read) <= 50 if kind == "endless" else len(read) >= 200


class Numbers(Dataset):
    def __init__(self, length):
        self.length, self.reads = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([float(index)]), torch.zeros(1)


def batches_of(rows):
    return (numbered(part) for part in torch.arange(rows).split(25))


LONG = {
    "generator": batches_of,
    "list": lambda rows: list(batches_of(rows)),
    "list with a small first batch": lambda rows: [numbered([0]), *batches_of(rows)],
    "stream of examples": lambda rows: Stream(zip(*numbered(range(rows)), strict=True)),
    "loader of a stream": lambda rows: DataLoader(Stream(batches_of(rows)), None),
    "loader": lambda rows: DataLoader(Numbers(rows), 25),
    "loader with a sampler": lambda rows: DataLoader(Numbers(rows), 25, sampler=range(rows)),
}


@pytest.mark.parametrize("form", LONG)
def test_a_subset_is_uniform_over_data_of_any_length(form, monkeypatch):
    monkeypatch.setattr(freezing, "MAX_EXAMPLES", 500)
    drawn = [drawn_from(LONG[form](3000), 40, seed) for seed in range(8)]
    assert {len(each) for each in drawn} == {40}
    assert stats.kstest(torch.cat(drawn) / 3000, "uniform").pvalue > 0.001


def test_a_job_that_was_stored_on_the_head_of_a_stream_keeps_those_examples(tmp_path):
    case = CASES["mlp"]()
    batches = list(zip(case.inputs.split(4), case.targets.split(4), strict=True))

    def line(data):
        objective = bs.Objective(case.model, case.loss, data, examples=2)
        return bs.line(objective, None, case.moved(1), points=3, out=tmp_path / "line.nc").loss

    stored = line(batches[:4])
    with pytest.warns(bs.BasinscopeWarning, match="from the start of the data"):
        assert line(Stream(batches)).equals(stored)


def test_a_loader_of_a_billion_rows_reads_the_chosen_ones():
    rows = Numbers(10**9)
    assert drawn_from(DataLoader(rows, 8, shuffle=True), 30).max() > 5e8
    assert rows.reads == 30


class Counted(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return map(self.rows.__getitem__, range(len(self.rows)))


@pytest.mark.parametrize(
    ("wrap", "examples"),
    [
        (lambda rows: rows, None),
        (lambda rows: rows, freezing.MAX_EXAMPLES + 1),
        (lambda rows: DataLoader(rows, 1000), None),
        (lambda rows: DataLoader(rows, None), None),
        (Counted, None),
    ],
)
def test_data_with_a_length_past_the_limit_is_refused_unread(wrap, examples):
    rows = Numbers(freezing.MAX_EXAMPLES + 2)
    with pytest.raises(bs.BasinscopeError, match="too large"):
        drawn_from(wrap(rows), examples)
    assert rows.reads == 0


def test_what_does_not_fit_in_memory_goes_to_disk(monkeypatch):
    case = CASES["mlp"]()
    case.inputs, case.targets = case.inputs.repeat(20, 1), case.targets.repeat(20)
    monkeypatch.setattr(frozen, "available_bytes", lambda _: 0)
    objective = case.objective()
    assert not landscape_of(objective).data.blocks[0].content[0].untyped_storage().resizable()
    assert float(objective.evaluate().loss) == pytest.approx(plain_loss(case), rel=1e-5)


def test_statistics_of_sorted_data_stay_close_when_it_takes_several_batches(monkeypatch):
    case = CASES["batchnorm_cnn"]()
    generator = torch.Generator().manual_seed(0)
    trend = torch.linspace(-3, 3, 1200).view(-1, 1, 1, 1)
    case.inputs = torch.randn(1200, 2, 4, 4, generator=generator) + trend
    case.targets = case.targets.repeat(50)
    monkeypatch.setattr(batchnorm, "ONE_BATCH_BYTES", 200 * 200)
    objective = case.objective(batchnorm="recompute")
    expected = plain_loss(case, None, "recompute")
    assert float(objective.evaluate().loss) == pytest.approx(expected, rel=1e-3)
    assert len(landscape_of(objective).evaluator().statistics_batches) > 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data is empty"),
        ((torch.zeros(0, 5), torch.zeros(0).long()), "data is empty"),
        (DataLoader(TensorDataset(torch.zeros(3, 5)), 8, drop_last=True), "data is empty"),
        ((torch.zeros(4, 5), torch.zeros(3).long()), "4 and 3 rows"),
        (torch.zeros(4, 5), "data is a Tensor"),
        ("train.csv", "data is a str"),
        ([(torch.zeros(4, 5),) * 3], "a tuple of 3"),
        ((1 / 0 for _ in "x"), "Reading data failed with ZeroDivisionError"),
    ],
)
def test_bad_data_is_named(data, message):
    case = CASES["mlp"]()
    with pytest.raises(bs.BasinscopeError, match=message):
        bs.Objective(case.model, case.loss, data)
