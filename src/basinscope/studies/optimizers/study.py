"""The study: its sizes, and its experiments in the order of the claims and questions."""

from dataclasses import replace

from basinscope.studies.definition import Study
from basinscope.studies.optimizers import (
    advice,
    batchnorm,
    end_points,
    generalisation,
    minima,
    regimes,
    runge_kutta,
    separating,
    switching,
)
from basinscope.studies.optimizers.data import Data
from basinscope.studies.optimizers.networks import Net
from basinscope.studies.optimizers.settings import (
    Advice,
    Convergence,
    Family,
    Generalisation,
    Measuring,
    Probes,
    Rates,
    Regimes,
    Settings,
)
from basinscope.studies.optimizers.tasks import Base, Workload

_FIVE: tuple[Base, ...] = ("sgd", "momentum", "rmsprop", "adadelta", "adam")
_THREE: tuple[Base, ...] = ("sgd", "rmsprop", "adam")
_SIX: tuple[Base, ...] = (*_FIVE, "adagrad")
_QUARTERS = (0.25, 0.5, 0.75)


def _doubling(lowest: float, count: int) -> tuple[float, ...]:
    """Rates a factor of two apart, and one far too high for step-size control to correct."""
    return (*(lowest * 2**n for n in range(count)), lowest * 2 ** (count + 2))


def _around(**middles: float) -> Rates:
    """For each optimizer its rate, with half and twice that."""
    return {name: (rate / 2, float(rate), rate * 2.0) for name, rate in middles.items()}


_PROBE_RATES = {
    "sgd": _doubling(0.025, 8),
    "momentum": _doubling(0.00625, 8),
    "adam": _doubling(0.0005, 8),
}


def _cpu() -> Settings:
    """Few examples and no dropout, so that narrow nets can fit their data in minutes."""
    images = Data("cifar10", 1024, 2048, 2048, size=16)
    rates = _around(sgd=0.1, momentum=0.01, rmsprop=0.001, adadelta=1.0, adam=0.001, adagrad=0.02)
    image_rates = rates | _around(sgd=0.2, momentum=0.02, rmsprop=0.002, adam=0.002, adagrad=0.04)
    text_rates = _around(sgd=4, momentum=0.5, rmsprop=0.004, adadelta=4, adam=0.008, adagrad=0.1)
    words = Data("ptb", 256, 512, 512, size=20, vocabulary=500)
    letters = Data("tinyshakespeare", 256, 256, 256, size=32, vocabulary=65)
    perceptron = Workload(Net("mlp", 1 / 2), replace(images, train=2048, size=8), 120, 64)
    return Settings(
        nin=Family(
            Workload(Net("nin", 1 / 6), images, 100, 64), _SIX, image_rates, stored=_QUARTERS
        ),
        vgg=Family(Workload(Net("vgg", 1 / 8), images, 60, 64), _FIVE, image_rates),
        lstm=Family(
            Workload(Net("lstm", 0.48, depth=1), words, 240, 16, clip=1.0), _FIVE, text_rates
        ),
        regression=Family(
            Workload(Net("mlp", 1 / 4), Data("friedman", 1024, 1024, 1024), 150, 64), _THREE, rates
        ),
        transformer=Family(
            Workload(Net("transformer", 3 / 16), letters, 150, 16, clip=1.0),
            _THREE,
            text_rates | _around(sgd=0.5, rmsprop=0.002, adam=0.002),
        ),
        probes=Probes(
            Workload(
                Net("mlp", 1 / 8), Data("cifar10", 8192, 4096, 4096, size=8), 2, 64, cooldown=0.0
            ),
            batch_sizes=(64, 512, 8192),
            epochs=(4, 24, 100),
            rates=_PROBE_RATES,
        ),
        generalisation=Generalisation(
            Family(perceptron, ("momentum", "sgd", "adam"), rates),
            large_batch=1024,
            large_batch_epochs=800,
            memorising_epochs=150,
        ),
        advice=Advice(
            Workload(Net("resnet", 1 / 2, 8), Data("cifar10", 8192, 2048, 2048, 16), 8, 64, 0.5),
            grid=(0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
        ),
        epochs_without_batchnorm=240,
        measuring=Measuring(profile_points=31, picture_points=13, products=60),
    )


def _long() -> Settings:
    """Enough images for narrow nets to generalise. Only NIN and VGG differ from `cpu`."""
    images = Data("cifar10", 10_000, 2000, 4000)
    nin = Workload(Net("nin", 1 / 4), images, 32, 32, cooldown=0.5)
    rates = _around(sgd=0.4, rmsprop=0.002, adam=0.004)
    fitted = Convergence(absolute=0.1)
    return replace(
        _cpu(),
        nin=Family(nin, _THREE, rates, fitted, stored=_QUARTERS),
        vgg=Family(replace(nin, net=Net("vgg", 1 / 8)), _THREE, rates, fitted),
        batchnorm_epochs=16,
        epochs_without_batchnorm=None,
        rates_without_batchnorm=0.25,
        measuring=Measuring(profile_points=21, picture_points=11, products=60),
    )


def _paper() -> Settings:
    """The paper's nets and rates. It gives no size for the LSTM; the questions' runs are ours."""
    images = Data("cifar10", 45_000, 5_000, 10_000)
    plain, adaptive = (0.01, 0.05, 0.1, 0.2), (0.0001, 0.0005, 0.001, 0.002)
    rates: Rates = {
        "sgd": plain,
        "momentum": plain,
        "rmsprop": adaptive,
        "adam": adaptive,
        # In PyTorch's form these two barely move at the paper's rates, so they get more.
        "adadelta": (*adaptive, 0.3, 1.0),
        "adagrad": (*adaptive, 0.01, 0.03),
    }
    text_rates = rates | {"sgd": (*plain, 1.0, 4.0)}
    words = Data("ptb", 24_000, 2_500, 2_300, size=35)
    letters = Data("tinyshakespeare", 14_000, 1_500, 1_500, size=64, vocabulary=65)
    nin = Workload(Net("nin", dropout=0.5), images, 200, 128)
    small = Workload(Net("resnet", depth=8), replace(images, train=8192), 200, 128)
    # A language model of a whole corpus levels off far above zero.
    text = Convergence(fitted=0.6)
    return Settings(
        nin=Family(nin, _SIX, rates, stored=_QUARTERS),
        vgg=Family(replace(nin, net=Net("vgg", dropout=0.5)), _SIX, rates),
        lstm=Family(
            Workload(Net("lstm", dropout=0.2), words, 100, 20, clip=1.0), _SIX, text_rates, text
        ),
        regression=Family(
            Workload(Net("mlp", depth=3), Data("friedman", 16_384, 4096, 4096), 200, 128),
            _SIX,
            rates,
        ),
        transformer=Family(
            Workload(Net("transformer", depth=4), letters, 100, 64, clip=1.0),
            _SIX,
            text_rates,
            text,
        ),
        probes=Probes(
            replace(small, cooldown=0.0),
            batch_sizes=(32, 128, 1024, 8192),
            epochs=(20, 40, 100, 400),
            rates=_PROBE_RATES,
        ),
        generalisation=Generalisation(
            Family(replace(small, net=Net("resnet", depth=20)), ("momentum", "sgd", "adam"), rates),
            large_batch=2048,
            large_batch_epochs=800,
            memorising_epochs=400,
        ),
        advice=Advice(
            Workload(Net("resnet", depth=20), images, 60, 128, cooldown=0.5),
            grid=(0.003, 0.01, 0.03, 0.1, 0.3, 1.0),
            examples=4096,
        ),
        seeds=5,
        measuring=Measuring(25, 61, 21, examples=45_000, curvature_examples=10_000, products=200),
    )


def _smoke() -> Settings:
    """Every experiment on the digits, with the fewest runs that exercise it."""
    images = Data("digits", 96, 32, 32, size=8)
    tokens = Data("digit-rows", 64, 32, 32, size=12, vocabulary=17)
    rates: Rates = dict.fromkeys(_SIX, (0.02,)) | {"sgd": (0.2,), "adadelta": (1.0,)}
    two: tuple[Base, ...] = ("sgd", "adam")

    def family(net: Net, data: Data) -> Family:
        return Family(Workload(net, data, 4, 48), two, rates)

    perceptron = family(Net("mlp", 1 / 16, depth=1), images)
    return Settings(
        nin=replace(family(Net("nin", 1 / 32), images), stored=(0.5,)),
        vgg=family(Net("vgg", 1 / 64), images),
        lstm=replace(family(Net("lstm", 0.04, depth=1), tokens), rates=rates | {"sgd": (0.5, 2.0)}),
        regression=family(Net("mlp", 1 / 16), Data("friedman", 96, 32, 32)),
        transformer=family(Net("transformer", 1 / 32, depth=1), tokens),
        probes=Probes(
            replace(perceptron.task, cooldown=0.0),
            batch_sizes=(32, 96),
            epochs=(2, 4),
            rates={"sgd": (0.1, 1.0), "momentum": (0.03, 0.3), "adam": (0.01, 0.1)},
            bases=two,
        ),
        generalisation=Generalisation(perceptron, 96, large_batch_epochs=8, memorising_epochs=4),
        advice=Advice(
            Workload(Net("resnet", 1 / 2, 8), images, 2, 48),
            grid=(0.03, 0.3),
            examples=48,
            budget=16,
        ),
        seeds=2,
        epochs_without_batchnorm=6,
        tableaus=("heun",),
        bad_starts=((-1.0, 1.0),),
        full_width=1 / 16,
        regimes=Regimes(
            bases=("sgd",), tableaus=("heun",), rates={"sgd": (0.1, 1.0)}, gradients=8, seeds=2
        ),
        measuring=Measuring(5, 5, 3, examples=48, curvature_examples=48, products=6),
    )


SMOKE, CPU, LONG, PAPER = _smoke(), _cpu(), _long(), _paper()

STUDY = Study(
    "optimizers",
    "Which minima do optimizers reach?",
    {"smoke": SMOKE, "cpu": CPU, "long": LONG, "paper": PAPER},
    [
        *minima.NETS,
        separating.DROPOUT,
        switching.EXPERIMENT,
        batchnorm.EXPERIMENT,
        batchnorm.BAD_STARTS,
        separating.FULL_WIDTH,
        runge_kutta.EXPERIMENT,
        separating.HEUN,
        runge_kutta.PROBES,
        generalisation.EXPERIMENT,
        minima.OTHER_TASKS,
        advice.EXPERIMENT,
        end_points.EXPERIMENT,
        regimes.EXPERIMENT,
    ],
)
