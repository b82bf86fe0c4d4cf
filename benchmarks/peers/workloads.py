"""The models and data that every contender gets, trained once and kept in the output folder."""

import runpy
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.datasets.cache import cached_file
from basinscope.training.loop import initialise, train

EXAMPLE = Path(__file__).parents[2] / "examples" / "cifar_resnet.py"
CIFAR = runpy.run_path(str(EXAMPLE))


def _two_convolutions():
    """Without batch norm, and with most of its weights in a dense layer."""
    first = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(6)
    head = nn.Flatten(), nn.Linear(64 * 36, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*first, *second, *head)


def _separable():
    """Depthwise and pointwise convolutions in turn, as in MobileNet."""

    def layer(*shape, **options):
        return nn.Conv2d(*shape, bias=False, **options), nn.BatchNorm2d(shape[1]), nn.ReLU()

    layers = [*layer(3, 32, 3, stride=2, padding=1)]
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)):
        layers += layer(inputs, inputs, 3, stride=stride, padding=1, groups=inputs)
        layers += layer(inputs, outputs, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


# No number was tuned on these. README.md names the one rule that they led to.
UNSEEN = {
    "ResNet-14": partial(bs.models.resnet, 14, width=1 / 2),
    "two convolutions": _two_convolutions,
    "separable": _separable,
}
SMALL = UNSEEN | {
    "ResNet-8": partial(bs.models.resnet, 8),
    "NIN": partial(bs.models.nin, width=1 / 6, dropout=0),
}


@dataclass(frozen=True)
class Setting:
    out: Path
    resnet: Path
    mlp: Path
    threads: int
    rounds: int
    reference_seconds: float
    exact_side: int
    tiny: bool  # A rehearsal of the harness, whose figures mean nothing.
    language_model: str = "distilbert/distilgpt2"

    def size(self, real, tiny):
        return tiny if self.tiny else real


@dataclass(frozen=True)
class Workload:
    setting: Setting
    name: str  # "resnet", "mlp", "language" or one of SMALL
    examples: int

    @cache  # noqa: B019  A worker process keeps its one workload.
    def load(self):
        """The model in evaluation mode, its inputs and its targets."""
        if self.name == "language":
            return _language(self.setting.language_model, self.examples)
        if self.name in SMALL:
            return _trained(self.setting, self.name).eval(), *cifar(self.setting, self.examples)
        if self.name == "mlp":
            model, data = mlp(), bs.datasets.load("mnist", examples=self.examples)
        else:
            model, data = bs.models.resnet(), cifar(self.setting, self.examples)
        model.load_state_dict(bs.load_weights(getattr(self.setting, self.name)))
        return model.eval(), *data

    @property
    def loss(self):
        return _token_loss if self.name == "language" else cross_entropy

    def objective(self, examples=None, seed=0):
        model, inputs, targets = self.load()
        return bs.Objective(model, self.loss, (inputs[:examples], targets[:examples]), seed=seed)

    def batches(self, size, examples=None):
        _, inputs, targets = self.load()
        return list(zip(inputs[:examples].split(size), targets[:examples].split(size), strict=True))

    def operations(self):
        """Floating-point operations of one pass, less those of the MLP's cached first layer."""
        from torch.utils.flop_counter import FlopCounterMode

        model, inputs, _ = self.load()
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(inputs[:1])
        cached = 2 * model[1].weight.numel() if self.name == "mlp" else 0
        return (counter.get_total_flops() - cached) * len(inputs)


def cifar(setting, examples):
    inputs, targets = CIFAR["images"]("train", examples)
    side = setting.size(32, 8)
    return inputs[..., :side, :side].contiguous(), targets


def _trained(setting, name):
    model, path = initialise(SMALL[name], seed=0), setting.out / f"{name}.pt"
    if not (path.exists() or setting.tiny):
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        data = cifar(setting, 8192)
        train(model, optimizer, cross_entropy, data, epochs=4, batch_size=64, order_seed=0)
        torch.save(model.state_dict(), path)
    if path.exists():
        model.load_state_dict(bs.load_weights(path))
    return model


def mlp():
    hidden = (nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


class _Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        return self.network(tokens, use_cache=False).logits


def _language(name, windows, window=64):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = {"attn_implementation": "eager", "dtype": torch.float32}
    network = AutoModelForCausalLM.from_pretrained(name, **options)
    text = cached_file("tinyshakespeare", "input.txt").read_text()[: 8 * windows * window]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids)
    inputs, targets = (tokens[start : start + windows * window] for start in (0, 1))
    return _Logits(network).eval(), inputs.view(windows, window), targets.view(windows, window)


def _token_loss(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_missing(setting):
    if not setting.resnet.exists():
        folder = setting.resnet.with_suffix("")
        for leftover in folder.glob("epoch-*.pt"):
            leftover.unlink()
        subprocess.run([sys.executable, EXAMPLE, "--seed=1", f"--out={folder}"], check=True)
    if not setting.mlp.exists():
        model = initialise(mlp, seed=0)
        data = bs.datasets.load("mnist", examples=setting.size(None, 1024))
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        train(model, optimizer, cross_entropy, data, epochs=3, batch_size=128, order_seed=0)
        torch.save(model.state_dict(), setting.mlp)
