import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from basinscope import BasinscopeError, datasets, models
from basinscope.training.loop import initialise, steps_per_epoch, train

DIGITS = datasets.load("digits", examples=65)


def small_nin(seed=0, dropout=0.5):
    return initialise(lambda: models.nin(width=0.05, channels=1, dropout=dropout), seed)


def run(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    options = {"epochs": 2, "batch_size": 32, "order_seed": 0} | options
    return train(model, optimizer, cross_entropy, DIGITS, **options)


def flat(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def batches_seen(examples, **options):
    seen, model = [], nn.Linear(1, 1)
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0].tolist()))
    numbers = torch.arange(float(examples))[:, None]
    train(model, torch.optim.SGD(model.parameters(), 0), mse_loss, (numbers, numbers), **options)
    return seen


def test_full_batch_training_equals_a_plain_loop():
    ours, plain = small_nin(dropout=0).double(), small_nin(dropout=0).double()
    inputs, labels = DIGITS[0].double(), DIGITS[1]

    def optimizer_and_schedule(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    optimizer, schedule = optimizer_and_schedule(plain)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = cross_entropy(plain(-inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())

    optimizer, schedule = optimizer_and_schedule(ours)
    options = {"scheduler": schedule, "clip": 0.1, "augment": torch.neg, "order_seed": 0}
    history = train(
        ours, optimizer, cross_entropy, (inputs, labels), epochs=3, batch_size=100, **options
    )
    assert history.losses == pytest.approx(losses)
    torch.testing.assert_close(flat(ours), flat(plain))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(examples=st.integers(2, 40), batch_size=st.integers(2, 50))
def test_an_epoch_shows_each_example_once_and_none_alone(examples, batch_size):
    seen = batches_seen(examples, epochs=1, batch_size=batch_size, order_seed=0)
    assert sorted(number for batch in seen for number in batch) == list(range(examples))
    assert len(seen) == steps_per_epoch(examples, batch_size)
    assert all(2 <= len(batch) <= batch_size + 1 for batch in seen)


def test_the_order_depends_on_its_seed_and_the_epoch_alone():
    first, again, other = (
        batches_seen(20, epochs=2, batch_size=20, order_seed=seed) for seed in (0, 0, 1)
    )
    assert first == again
    assert len({tuple(order) for order in first + other}) == 4


def test_the_initial_point_has_its_own_seed():
    assert torch.equal(flat(small_nin(1)), flat(small_nin(1)))
    assert not torch.equal(flat(small_nin(1)), flat(small_nin(2)))


def test_a_run_continues_exactly_from_a_stored_epoch():
    whole, stored = small_nin(), {}
    optimizer = torch.optim.Adam(whole.parameters())

    def store(history):
        stored[history.epoch] = copy.deepcopy((whole.state_dict(), optimizer.state_dict()))
        torch.rand(3)  # What a callback draws must not reach the run.

    complete = run(whole, optimizer, epochs=3, on_epoch=store)
    resumed = small_nin(seed=5)
    fresh = torch.optim.Adam(resumed.parameters())
    resumed.load_state_dict(stored[1][0])
    fresh.load_state_dict(stored[1][1])
    rest = run(resumed, fresh, start_epoch=1, epochs=3)
    assert torch.equal(flat(resumed), flat(whole))
    assert (rest.epoch, rest.losses) == (3, complete.losses[1:])


def test_random_state_and_mode_survive_even_an_exception():
    state = torch.get_rng_state()
    model = small_nin().eval()
    run(model)
    assert model.stage1[1].num_batches_tracked == 4
    with pytest.raises(ZeroDivisionError):
        run(model, on_step=lambda: 1 / 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for module in model.modules())


def test_an_optimizer_may_call_the_closure_several_times():
    model = initialise(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), 0)
    history = run(model, torch.optim.LBFGS(model.parameters(), max_iter=3), batch_size=65)
    assert (history.steps, history.gradients) == (2, 6)
    assert history.losses[1] < history.losses[0]


@pytest.mark.parametrize(("batch_size", "steps"), [(2, 16), (65, 1)])
def test_divergence_ends_the_run_and_is_reported(batch_size, steps):
    model, epochs = small_nin(), []
    optimizer = torch.optim.SGD(model.parameters(), float("inf"))
    history = run(model, optimizer, batch_size=batch_size, on_epoch=epochs.append)
    assert history.diverged
    assert (history.epoch, history.steps, epochs) == (0, steps, [])


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"order_seed": -1}, {"epochs": 1, "start_epoch": 2}]
)
def test_bad_options_are_named(options):
    with pytest.raises(BasinscopeError, match=next(iter(options))):
        run(small_nin(), **options)


@pytest.mark.parametrize(("width", "channels_last"), [(1, True), (0.125, False)])
def test_a_narrow_resnet_avoids_the_format_in_which_torch_crashes(width, channels_last):
    model, seen = initialise(lambda: models.resnet(8, width=width, channels=1), 0), set()
    model.stage2.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].stride(1) == 1))
    run(model, epochs=1)
    assert seen == {channels_last}


def test_empty_data_is_refused():
    with pytest.raises(BasinscopeError, match="0 inputs"):
        batches_seen(0, epochs=1, batch_size=2, order_seed=0)
