import pytest
import torch
from torch import nn

from basinscope import BasinscopeError, models

IMAGE_MODELS = [models.nin, models.vgg, models.resnet]


def layers(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def at_full_size(build):
    with torch.device("meta"):
        return build()


@pytest.mark.parametrize("build", IMAGE_MODELS)
@pytest.mark.parametrize("batchnorm", [True, False])
@pytest.mark.parametrize("side", [8, 16, 28, 32])
def test_every_weight_reaches_the_logits(build, batchnorm, side):
    model = build(width=0.125, batchnorm=batchnorm, classes=7, channels=1)
    logits = model(torch.randn(4, 1, side, side))
    assert logits.shape == (4, 7)
    nn.functional.cross_entropy(logits, torch.arange(4)).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert bool(layers(model, nn.BatchNorm1d | nn.BatchNorm2d)) == batchnorm


def test_nin_is_that_of_the_paper():
    model = at_full_size(models.nin)
    convolutions = layers(model, nn.Conv2d)
    assert [c.out_channels for c in convolutions] == [192, 160, 96, 192, 192, 192, 192, 192, 10]
    assert [c.kernel_size[0] for c in convolutions] == [5, 1, 1, 5, 1, 1, 3, 1, 1]
    assert [layer.p for layer in layers(model, nn.Dropout)] == [0.5, 0.5]


def test_vgg_is_that_of_the_paper():
    model = at_full_size(models.vgg)
    channels = [layer.out_channels for layer in layers(model, nn.Conv2d)]
    assert channels == [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6
    assert [layer.weight.shape for layer in layers(model, nn.Linear)] == [(512, 512), (10, 512)]


@pytest.mark.parametrize("depth", [8, 20, 56])
def test_depth_counts_the_weighted_layers_of_the_main_path(depth):
    model = models.resnet(depth, width=0.25)
    wide = [layer for layer in layers(model, nn.Conv2d) if layer.kernel_size == (3, 3)]
    assert len(wide) + len(layers(model, nn.Linear)) == depth


def test_a_deep_resnet_without_batch_norm_starts_with_moderate_logits():
    assert models.resnet(110, batchnorm=False)(torch.randn(4, 3, 8, 8)).abs().max() < 30


def test_the_lstm_sees_only_the_past():
    model = models.lstm(11, width=0.05)
    before, after = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    assert before.shape == (11, 4)
    assert torch.isclose(before, after).all(0).tolist() == [True, True, False, False]


def test_tying_saves_one_matrix():
    tied, free = (
        sum(p.numel() for p in models.lstm(11, width=0.05, tied=tie).parameters())
        for tie in (True, False)
    )
    assert free - tied == 11 * 10


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (models.resnet, {"depth": 18}),
        (models.nin, {"width": 0}),
        (models.vgg, {"dropout": 1}),
        (models.vgg, {"classes": 0}),
        (models.lstm, {"vocabulary": 2.5}),
    ],
)
def test_bad_options_are_named(build, options):
    ((name, value),) = options.items()
    with pytest.raises(BasinscopeError, match=f"{name} is {value}"):
        build(**options)
