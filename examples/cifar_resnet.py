"""Train a ResNet-20 on CIFAR-10, then measure it.

    python examples/cifar_resnet.py --optimizer sgd --seed 1 --out runs/sgd
    python examples/cifar_resnet.py --optimizer adam --seed 2 --out runs/adam
    basinscope inspect examples/cifar_resnet.py:objective runs/sgd.pt
    basinscope compare examples/cifar_resnet.py:objective runs/sgd.pt runs/adam.pt

`--out runs/sgd` writes runs/sgd/epoch-0.pt (the initial point), one more file after each epoch,
and the last again as runs/sgd.pt.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.training.loop import History, initialise, steps_per_epoch, train

BATCH_SIZE = 64
PEAK_RATES = {"sgd": 0.1, "adam": 0.005}


def objective(examples: int = 2048) -> bs.Objective:
    """The loss on the first training images, with as many test images held out."""
    return bs.Objective(
        initialise(bs.models.resnet, seed=0),
        cross_entropy,
        images("train", examples),
        held_out=images("test", examples),
        batch_size=BATCH_SIZE,
    )


def images(split: str, examples: int | None = None) -> tuple[Tensor, Tensor]:
    """CIFAR-10, with pixels brought to about zero mean and unit variance."""
    inputs, labels = bs.datasets.load("cifar10", split, examples=examples)
    return inputs.sub_(0.5).div_(0.25), labels


def mirror_half(batch: Tensor) -> Tensor:
    mirrored = torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5
    return torch.where(mirrored, batch.flip(-1), batch)


def make_optimizer(name: str, model: nn.Module) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(model.parameters(), PEAK_RATES[name], momentum=0.9)
    return torch.optim.Adam(model.parameters(), PEAK_RATES[name])


@torch.inference_mode()
def accuracy(model: nn.Module, inputs: Tensor, labels: Tensor) -> float:
    device = next(model.eval().parameters()).device
    guesses = [model(batch.to(device)).argmax(1).cpu() for batch in inputs.split(BATCH_SIZE)]
    return (torch.cat(guesses) == labels).float().mean().item()


def run(options: argparse.Namespace) -> None:
    data = images("train", options.images)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    model = initialise(bs.models.resnet, options.seed).to(device)
    optimizer = make_optimizer(options.optimizer, model)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        PEAK_RATES[options.optimizer],
        total_steps=options.epochs * steps_per_epoch(len(data[0]), BATCH_SIZE),
        anneal_strategy="linear",
        cycle_momentum=False,
    )

    def save(path: Path) -> None:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    def on_epoch(history: History) -> None:
        save(options.out / f"epoch-{history.epoch}.pt")
        print(f"epoch {history.epoch}: training loss {history.losses[-1]:.3f}", flush=True)

    options.out.mkdir(parents=True, exist_ok=True)
    save(options.out / "epoch-0.pt")
    history = train(
        model,
        optimizer,
        cross_entropy,
        data,
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        order_seed=options.seed,
        scheduler=schedule,
        augment=mirror_half,
        on_epoch=on_epoch,
    )
    if history.diverged:
        raise SystemExit(f"Training diverged in epoch {history.epoch + 1}.")
    save(options.final)
    print(f"{options.final}: test accuracy {accuracy(model, *images('test')):.1%}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--optimizer", choices=PEAK_RATES, default="sgd")
    parser.add_argument("--seed", type=int, default=0, help="of the initial point and batch order")
    parser.add_argument("--images", type=int, default=20_000, help="how many, of 50,000")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--out", type=Path, help="default: runs/OPTIMIZER-SEED")
    options = parser.parse_args()
    if min(options.images, options.epochs) < 1 or options.seed < 0:
        parser.error("--images and --epochs must be 1 or more, and --seed 0 or more")
    options.out = (options.out or Path("runs", f"{options.optimizer}-{options.seed}")).resolve()
    options.final = Path(f"{options.out}.pt")
    if options.final.exists() or any(options.out.glob("epoch-*.pt")):
        parser.error(f"{options.out} holds an earlier run; choose another --out")
    return options


if __name__ == "__main__":
    try:
        run(parse_options())
    except bs.BasinscopeError as error:
        raise SystemExit(str(error)) from None
