"""What we cut, draw or split depends neither on the order of the rows nor on their copies."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import basinscope as bs
from basinscope.basins.merging.averaging import averaging_gain
from basinscope.basins.merging.tasks import task_of
from basinscope.batches.frozen import store
from basinscope.objective import batchnorm
from basinscope.objective.gains import gain
from basinscope.objective.landscape import landscape_of
from basinscope.training.minibatches import Examples
from basinscope.training.parts import Parts

ROWS, CLASSES = 512, 4
FORMS = {
    "tensors": lambda x, y: (x, y),
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 64),
}


def blobs(rows=ROWS):
    generator = torch.Generator().manual_seed(0)
    centres = 1.5 * torch.randn(CLASSES, 6, generator=generator)
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    return centres[labels] + torch.randn(rows, 6, generator=generator), labels


def by_class(inputs, labels):
    return inputs[labels.argsort()], labels.sort().values


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, CLASSES))
    optimizer, (inputs, labels) = torch.optim.SGD(model.parameters(), 0.1), blobs()
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


@pytest.fixture(scope="module")
def models():
    return trained(0), trained(1)


def sgd(objective):
    return torch.optim.SGD(objective.model.parameters(), 0.1)


def halfway(objective, weights):
    return landscape_of(objective).variant(batchnorm="recompute").evaluate(weights).loss


CALLS = {
    "monitor": lambda f, _: bs.Monitor(f, sgd(f)).close()[["loss", "sharpness"]].to_array(),
    "eigenvalues": lambda f, _: bs.eigenvalues(f)[["population", "population_high"]].to_array(),
    "noise_scale": lambda f, _: bs.noise_scale(f).gradient_variance,
    "repair": lambda f, other: halfway(f, bs.merge(f, f.model, other, repair=True)),
    "align": lambda f, other: (
        bs.align(f, f.model, other, method="loss", steps=20).result.peak_loss_after
    ),
    "curve": lambda f, other: bs.connect(f, f.model, other, steps=40, points=3).loss.max(),
}


@pytest.mark.parametrize("call", CALLS)
def test_sorted_data_gives_what_shuffled_data_gives(models, call):
    mixed, in_order = (
        CALLS[call](bs.Objective(models[0], F.cross_entropy, FORMS["loader"](*data)), models[1])
        for data in (blobs(), by_class(*blobs()))
    )
    assert in_order.values == pytest.approx(mixed.values, rel=0.3)


def test_sorted_data_gets_the_same_inspection(models):
    mixed, in_order = (
        bs.inspect(
            bs.Objective(models[0], F.cross_entropy, FORMS["loader"](*data)),
            stages=["problems", "convergence"],
            budget=1e5,
        )
        for data in (blobs(), by_class(*blobs()))
    )
    assert in_order.attrs["verdict"] == mixed.attrs["verdict"]
    for name in ("loss", "shuffled_loss"):
        assert in_order["signals"][name] == pytest.approx(float(mixed["signals"][name]), rel=0.2)


def loop(model, inputs, labels, size):
    training = copy.deepcopy(model).train()
    return F.cross_entropy(torch.cat([training(x) for x in inputs.split(size)]), labels).item()


@pytest.mark.parametrize("form", FORMS)
def test_only_the_users_own_batches_stay_sorted(models, form):
    data = by_class(*blobs())
    found = bs.Objective(models[0], F.cross_entropy, FORMS[form](*data), batchnorm="batch")
    fair, given = loop(models[0], *blobs(), 128), loop(models[0], *data, 64)
    assert given > 3 * fair
    expected = pytest.approx(given, 1e-5) if form == "loader" else pytest.approx(fair, 0.1)
    assert float(found.evaluate().loss) == expected
    stored = landscape_of(bs.Objective(models[0], F.cross_entropy, FORMS[form](*data)))
    assert float(stored.variant(batchnorm="batch").evaluate().loss) == pytest.approx(fair, 0.1)
    assert float(stored.as_asked("batch").evaluate().loss) == expected


def test_data_in_no_order_keeps_its_batches(models):
    found = bs.Objective(models[0], F.cross_entropy, blobs(), batchnorm="batch").evaluate()
    assert float(found.loss) == pytest.approx(loop(models[0], *blobs(), 128), 1e-5)


def spread(output, target):
    return (output - target).std()


def roughness(output, target):
    return (output - target).diff(dim=0).square().mean().sqrt()


@pytest.mark.parametrize(
    ("loss", "form", "size"),
    [(spread, "tensors", ROWS), (spread, "loader", 64), (roughness, "tensors", 128)],
)
def test_a_coupled_loss_is_mixed_unless_its_batches_mean_something(loss, form, size):
    inputs, targets = torch.ones(ROWS, 1), torch.linspace(0, 1, ROWS)[:, None]
    objective = bs.Objective(nn.Linear(1, 1), loss, FORMS[form](inputs, targets))
    expected = torch.stack([loss(0, part) for part in targets.split(size)]).mean()
    with pytest.warns(bs.BasinscopeWarning, match="depends on how the data is cut"):
        assert float(objective.evaluate().loss) == pytest.approx(float(expected), rel=0.02)


@pytest.mark.parametrize("order", ["periodic", "sorted blocks"])
def test_recomputed_statistics_are_those_of_all_the_data(models, order, monkeypatch):
    inputs, labels = by_class(*blobs())
    if order == "periodic":
        rows = torch.arange(ROWS).view(CLASSES, -1).T.flatten()
        inputs, labels = inputs[rows], labels[rows]
    else:
        monkeypatch.setattr("basinscope.batches.frozen.BLOCK_BYTES", 1000)
    monkeypatch.setattr(batchnorm, "ONE_BATCH_BYTES", 32 * ROWS // CLASSES)
    landscape = landscape_of(bs.Objective(models[0], F.cross_entropy, (inputs, labels)))
    found = landscape.with_statistics(landscape.point())["1.running_var"]
    assert len(landscape.variant(batchnorm="recompute").evaluator().statistics_batches) > 2
    assert found == pytest.approx(models[0][0](inputs).var(0).detach(), rel=0.03)


def test_minibatches_of_sorted_batches_with_other_shapes_are_mixed():
    data = store((torch.randn(16, 3 + n), torch.full((16,), n // 4)) for n in range(16))
    steps = Examples.shuffled(data, 0).minibatches(16, 0)
    classes = [len(torch.cat([y for _, y in next(steps)]).unique()) for _ in range(16)]
    assert sum(classes) / 16 > 2


def of_growing_length(inputs, labels):
    batches = enumerate(zip(inputs.split(64), labels.split(64), strict=True))
    return [(F.pad(x[:, None], (0, 0, 0, padding)), y) for padding, (x, y) in batches]


@pytest.mark.parametrize("mode", ["batch", "recompute"])
def test_sorted_batches_that_cannot_be_mixed_are_refused_unless_asked_for(models, mode):
    def landscape(data):
        options = {"forward": lambda model, batch: (model(batch[0].sum(1)), batch[1])}
        padded = of_growing_length(*data)
        return landscape_of(bs.Objective(models[0], F.cross_entropy, padded, **options))

    fair = landscape(blobs()).variant(batchnorm=mode).evaluate().loss
    assert float(fair) == pytest.approx(loop(models[0], *blobs(), 64), rel=0.1)
    in_order = landscape(by_class(*blobs()))
    with pytest.raises(bs.BasinscopeError, match="sorted by their targets"):
        in_order.variant(batchnorm=mode).evaluate()
    given = in_order.as_asked("batch").evaluate().loss
    assert float(given) == pytest.approx(loop(models[0], *by_class(*blobs()), 64), rel=1e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_rows_that_differ_only_in_columns_that_nothing_reads_are_copies(is_weighted):
    def forward(model, batch):
        batch = {k: v.to("cpu", copy=True) for k, v in batch.items() if k != "file"}
        losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        return losses * batch["weight"] if is_weighted else losses

    def columns(rows):
        (inputs, labels), ids = blobs(), torch.randperm(10_000)[: len(rows)]
        others = {"id": ids, "file": list(map(str, ids)), "weight": torch.rand(len(rows))}
        return [{"x": inputs[rows], **others, "y": labels[rows]}]

    model = nn.Linear(6, CLASSES)
    nn.init.zeros_(model.weight)  # The inputs are read, although they change nothing here.
    data, held_out = columns(torch.arange(40).repeat(5)), columns(torch.arange(20, 80))
    landscape = landscape_of(bs.Objective(model, None, data, held_out=held_out, forward=forward))
    for each in (landscape.data, landscape.data.shuffled()[0].take(torch.arange(200))):
        assert each.distinct == (200 if is_weighted else 40)
    assert landscape.held_out.unseen_in(landscape.data).examples == (60 if is_weighted else 40)


def rows_of(landscape):
    return {tuple(row) for x, _ in landscape.data.cut() for row in x.tolist()}


@pytest.mark.parametrize("repeat", [torch.Tensor.repeat, torch.Tensor.repeat_interleave])
@pytest.mark.parametrize("held_out", [None, slice(0, 40), slice(20, 80)])
def test_no_row_falls_on_both_sides_of_a_split(models, repeat, held_out):
    (inputs, labels), rows = blobs(), repeat(torch.arange(40), 5)
    other = held_out and (inputs[held_out], labels[held_out])
    data = inputs[rows], labels[rows]
    landscape = landscape_of(bs.Objective(models[0], F.cross_entropy, data, held_out=other))
    task = task_of(landscape, [1e9] * 3)
    trials = Examples.shuffled(landscape.data, 0).split(0.2, 0)
    dealt = Parts.dealt(landscape, 100)
    for parts in (
        [dealt.fit, dealt.choose, dealt.confirm],
        [task.fit, task.unfitted, task.report],
        [task.choose, task.report],
        [landscape.with_data(landscape.data.take(each.units)) for each in trials],
    ):
        seen = list(map(rows_of, parts))
        assert all(seen) and len(set().union(*seen)) == sum(map(len, seen))


def test_copies_are_known_under_other_padding():
    def padded(width):
        tokens = F.pad(torch.tensor([[5, 6], [7, 8]]), (0, width), value=1)
        return {"input_ids": tokens, "attention_mask": (tokens > 1).long()}

    assert store([padded(0), padded(3)]).distinct == 2


def test_copies_do_not_narrow_the_interval_of_a_loss_a_barrier_or_a_gain(models):
    def widths(times):
        data = [torch.cat([each] * times) for each in blobs(60)]
        objective = bs.Objective(models[0], F.cross_entropy, data)
        landscape = landscape_of(objective)
        points = {name: landscape.point(model) for name, model in zip("ab", models, strict=True)}
        ends = (landscape.measure(point)[""] for point in points.values())
        gains = gain(*ends), averaging_gain(landscape, points)
        loss, line = objective.evaluate(), bs.line(objective, *models, points=3)
        others = loss.loss_se, loss.loss_high - loss.loss_low, line.barrier_high - line.barrier_low
        return [*(each.high - each.low for each in gains), *map(float, others)]

    assert widths(10) == pytest.approx(widths(1), rel=0.02)


def test_a_subset_of_padded_batches_leaves_batch_norm_whole_batches(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    inputs, targets = torch.randn(40, 16, 1, 4), torch.randint(3, (40, 16))
    batches = [(F.pad(inputs[n], (0, 0, 0, n)), targets[n]) for n in range(40)]

    def forward(net, batch):
        return net(batch[0].sum(1)), batch[1]

    objective = bs.Objective(model, F.cross_entropy, batches, forward=forward)
    subset = landscape_of(objective).variant(batchnorm="batch", examples=48)
    assert [len(batch[1]) for batch in subset.data.cut()] == [16] * 3
    expected = torch.stack([F.cross_entropy(*forward(model, b)) for b in subset.data.cut()]).mean()
    assert subset.evaluate().loss.item() == pytest.approx(expected.item(), rel=1e-5)
    tree = bs.compare(objective, None, None, budget=1, curve=False, out=tmp_path / "compare.nc")
    assert tree.attrs["verdict"] == "same basin"
