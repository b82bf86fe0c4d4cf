"""What `Monitor`, at its defaults, adds to the training of examples/cifar_resnet.py."""

import time

from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.training.loop import initialise, train
from benchmarks.peers.timing import timed
from benchmarks.peers.workloads import CIFAR, cifar


def overhead(setting):
    """Monitor works only inside its own calls, so one run gives both times."""
    data, size = cifar(setting, setting.size(20_000, 16)), CIFAR["BATCH_SIZE"]
    model = initialise(bs.models.resnet, seed=1)
    optimizer, spent = CIFAR["make_optimizer"]("sgd", model), []

    def step():
        start = time.perf_counter()
        monitor.step()
        spent.append(time.perf_counter() - start)

    first = timed(
        lambda: bs.Monitor(bs.Objective(model, cross_entropy, data, batch_size=size), optimizer)
    )
    monitor, options = first.value, {"batch_size": size, "order_seed": 1, "on_step": step}
    run = timed(
        lambda: train(
            model, optimizer, cross_entropy, data, epochs=setting.monitor_epochs, **options
        )
    )
    last, training = timed(monitor.close), run.seconds - sum(spent)
    added = first.seconds + sum(spent) + last.seconds
    return (
        f"Monitor added {added / training:.1%} to {training:.0f} s of training "
        f"({setting.monitor_epochs} epoch(s)): {first.seconds:.1f} s at the start, "
        f"{sum(spent):.1f} s on the way and {last.seconds:.1f} s at the end, "
        f"for {last.value.sizes['step']} records of {last.value.products.values.tolist()} products."
    )
