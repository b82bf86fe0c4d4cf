"""Odd models give the numbers of a plain twin, or an error that names the module."""

import copy
import functools
import logging
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import basinscope as bs
from basinscope.objective.gradient_check import GradientMismatchError
from tests.cases import CASES, Case
from tests.objective.odd_models import INPUTS, LABELS, ODD, Plain
from tests.oracles import dense_hessian, plain_loss

BATCHES = list(zip(INPUTS.split(8), LABELS.split(8), strict=True))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def objective_of(model, **options):
    return bs.Objective(model, **{"loss": F.cross_entropy, "data": BATCHES, **options})


def loss_of(objective, weights=None):
    return float(objective.evaluate(weights).loss)


def mixed(first, second):
    return {name: (first[name] + second[name]) / 2 for name in first}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_model_has_the_landscape_of_its_plain_twin(name):
    model, options = ODD[name]()
    twin = Case(Plain(), F.cross_entropy, INPUTS, LABELS)
    own, other = copy.deepcopy(model.state_dict()), twin.model.state_dict()
    flags = [module.training for module in model.modules()]
    objective = objective_of(model, **options)
    line = bs.line(objective, None, other, points=3)
    expected = [plain_loss(twin, state) for state in (own, mixed(own, other), other)]
    assert line.loss.values.tolist() == pytest.approx(expected, rel=1e-5)
    assert_close(
        bs.hessian(objective, other).dense().double(), dense_hessian(twin), atol=1e-5, rtol=0
    )
    assert_close(model.state_dict(), own, atol=0, rtol=0)
    assert [module.training for module in model.modules()] == flags


def test_a_plain_model_takes_no_slower_way(case, caplog):
    with caplog.at_level(logging.INFO, "basinscope"):
        bs.hessian(case.objective(), case.moved(1))
    assert "the model as it is" not in caplog.text


class Folding(nn.Linear):
    """Adds its low-rank update to the frozen weight in evaluation mode."""

    def __init__(self):
        super().__init__(4, 3, bias=False)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(3, 2))
        self.dropout, self.folded = nn.Dropout(0.5), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        update = 0 if self.folded else self.dropout(x) @ (self.up @ self.down).T
        return super().forward(x) + update


def test_weights_that_fold_on_eval_stay_apart():
    model, other = nn.Sequential(Folding()), nn.Sequential(Folding())
    objective, layer = objective_of(model), other[0]
    loss = F.cross_entropy(INPUTS @ (layer.weight + layer.up @ layer.down).T, LABELS)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [layer.down, layer.up])])
    assert_close(bs.hessian(objective, other).gradient, gradient)
    assert loss_of(objective, other.eval()) == pytest.approx(loss.item(), rel=1e-5)
    with pytest.raises(bs.BasinscopeError, match=r"0 \(Folding\) has folded"):
        objective_of(other)


class Scaled(Plain):
    def __init__(self, scale=1.0, name="tanh"):
        super().__init__()
        self.scale, self.name = scale, name

    def get_extra_state(self):
        return {"scale": self.scale, "name": self.name}

    def set_extra_state(self, state):
        self.scale, self.name = state["scale"], state["name"]

    def forward(self, x):
        return super().forward(x * self.scale)


def test_extra_state_moves_with_the_weights(tmp_path):
    model, other, middle = Scaled(), Scaled(3.0), Scaled(2.0)
    objective = objective_of(model)
    middle.load_state_dict(mixed(*(dict(m.named_parameters()) for m in (model, other))), False)
    expected = [F.cross_entropy(each(INPUTS), LABELS).item() for each in (model, middle, other)]
    found = bs.line(objective, None, other.state_dict(), points=3).loss
    assert found.values.tolist() == pytest.approx(expected, rel=1e-5)
    model.load_state_dict(bs.align(objective, None, other))
    assert model.scale == 3
    with pytest.raises(bs.BasinscopeError, match=r"_extra_state is .*'relu'"):
        objective.evaluate(Scaled(name="relu").state_dict())


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_divides_a_mixture_by_its_own_singular_value(norm):
    first, second = (nn.Sequential(norm(nn.Linear(4, 3, bias=False))) for _ in range(2))
    weight = sum(next(each.parameters()) for each in (first, second)).detach() / 2
    expected = F.cross_entropy(INPUTS @ weight.T / torch.linalg.matrix_norm(weight, 2), LABELS)
    line = bs.line(objective_of(first), None, second, points=3)
    assert float(line.loss[1]) == pytest.approx(expected.item(), rel=1e-5)
    assert float(line.loss[2]) == pytest.approx(
        F.cross_entropy(second.eval()(INPUTS), LABELS).item(), rel=1e-5
    )


class Fourier(nn.Module):
    def __init__(self, as_pairs=False):
        super().__init__()
        modes = torch.randn(3, dtype=torch.cfloat)
        self.modes = nn.Parameter(torch.view_as_real(modes) if as_pairs else modes)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        modes = self.modes if self.modes.is_complex() else torch.complex(*self.modes.unbind(-1))
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * modes, 4))


def test_a_complex_weight_is_a_pair_of_reals():
    model, other, twin = Fourier(), Fourier(), Case(Fourier(True), F.cross_entropy, INPUTS, LABELS)
    middle = mixed(model.state_dict(), other.state_dict())
    twin.model.load_state_dict(middle | {"modes": torch.view_as_real(middle["modes"])})
    objective = objective_of(model)
    line = bs.line(objective, None, other, points=3)
    assert float(line.loss[1]) == pytest.approx(plain_loss(twin), rel=1e-5)
    assert_close(bs.hessian(objective, middle, dtype=torch.float64).dense(), dense_hessian(twin))
    assert_close(bs.merge(objective, None, other, align=False, repair=False), middle)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer(layout):
    class Mixing(Plain):
        def __init__(self, matrix):
            super().__init__()
            self.register_buffer("mix", matrix)

        def forward(self, x):
            return super().forward((self.mix @ x.T).T)

    matrix = torch.eye(4) + torch.eye(4).roll(1, 0)
    first, second = (Mixing(matrix.to_sparse(layout=layout)) for _ in range(2))
    objective = objective_of(first)
    ends = [F.cross_entropy(each(INPUTS), LABELS).item() for each in (first, second)]
    assert bs.line(objective, None, second, points=2).loss.values == pytest.approx(ends, rel=1e-5)
    other = Mixing(torch.eye(4).to_sparse(layout=layout))
    assert loss_of(objective, other) == pytest.approx(F.cross_entropy(other(INPUTS), LABELS).item())
    with pytest.raises(bs.BasinscopeError, match="mix is sparse and differs"):
        bs.line(objective, None, other)


@pytest.mark.parametrize("mode", ["keep", "recompute", "batch"])
def test_batch_norm_in_torchscript(mode):
    case = CASES["batchnorm_cnn"]()
    state = case.moved(1)
    objective = bs.Objective(torch.jit.script(case.model), case.loss, case.loader(), batchnorm=mode)
    assert loss_of(objective, state) == pytest.approx(plain_loss(case, state, mode), rel=1e-5)


def test_batch_norm_that_tracing_has_fixed_is_refused():
    case = CASES["batchnorm_cnn"]()
    traced = torch.jit.trace(case.model.eval(), case.inputs)
    assert loss_of(bs.Objective(traced, case.loss, case.loader())) == pytest.approx(
        plain_loss(case)
    )
    with pytest.raises(bs.BasinscopeError, match=r"torch\.jit\.trace"):
        bs.Objective(traced, case.loss, case.loader(), batchnorm="batch").evaluate()


class Remembers(nn.Linear):
    @functools.lru_cache  # noqa: B019
    def doubled(self):
        return 2 * self.weight.detach()

    def forward(self, x):
        return F.linear(x, self.doubled(), self.bias)


class ComputedOnce(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.doubled = 2 * self.weight

    def forward(self, x):
        return x @ self.doubled.T + self.bias


class Registered(nn.Linear):
    scales = weakref.WeakKeyDictionary()  # noqa: RUF012

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scales[self] = 3

    def forward(self, x):
        return super().forward(x) * self.scales.get(self, 1)


@pytest.mark.parametrize("kind", [Remembers, ComputedOnce, Registered])
def test_what_no_copy_can_follow_is_refused_by_the_name_of_its_module(kind):
    model = Plain()
    model.body = kind(4, 5)
    with pytest.raises(bs.BasinscopeError, match=rf"body \({kind.__name__}\)"):
        objective_of(model)


def test_a_weight_may_be_clipped_in_forward_but_not_worn_down():
    class Rewrites(Plain):
        def forward(self, x):
            self.rewrite(self.body.weight.data)
            return super().forward(x)

    model = Rewrites()
    model.rewrite = lambda weight: weight.clamp_(-0.2, 0.2)
    found = loss_of(objective_of(model))
    assert model.body.weight.max() > 0.2
    assert found == pytest.approx(F.cross_entropy(model(INPUTS), LABELS).item())
    model.rewrite = lambda weight: weight.mul_(0.999)
    with pytest.raises(bs.BasinscopeError, match=r"body\.weight changes each time"):
        objective_of(model)


def test_a_loss_that_refuses_a_diverged_checkpoint_gives_nan():
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    objective = bs.Objective(model, F.binary_cross_entropy, (INPUTS, torch.ones(22, 1)))
    diverged = {name: value * torch.nan for name, value in model.state_dict().items()}
    assert objective.evaluate(diverged).loss.isnull()


def test_a_model_that_reads_the_original_is_refused_before_it_changes_that():
    class Global(Plain):
        def forward(self, x):
            model.body.weight.data.zero_()
            return super().forward(x)

    model = Global()
    with pytest.raises(bs.BasinscopeError, match=r"reads body\.weight of your own model"):
        objective_of(model)
    assert model.body.weight.all()


def test_a_penalty_that_reads_both_models_is_not_guessed_at():
    model = Plain()
    with pytest.raises(bs.BasinscopeError, match=r"copy\.deepcopy"):
        objective_of(model, penalty=lambda m: (m.head.bias - model.head.bias).square().sum())


def test_a_part_of_the_gradient_that_detach_hides_is_restored_with_a_warning():
    class Stopped(Plain):
        def forward(self, x):
            hidden = self.body(x).tanh()
            return self.head(3 * hidden - 2 * hidden.detach())

    twin = Case(Plain(), F.cross_entropy, INPUTS, LABELS)
    with pytest.warns(bs.BasinscopeWarning, match="hides a part of the gradient of body"):
        found = bs.hessian(objective_of(Stopped()), twin.model, dtype=torch.float64)
    assert_close(found.dense(), dense_hessian(twin))


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.detach, lambda h: h + torch.no_grad()(torch.sin)(h)]
)
def test_a_gradient_that_is_not_the_slope_is_refused_with_its_module(spoil):
    class Spoilt(Plain):
        def forward(self, x):
            return self.head(spoil(self.body(x).tanh()))

    objective = objective_of(model := Spoilt())
    assert loss_of(objective) == pytest.approx(F.cross_entropy(model(INPUTS), LABELS).item())
    with pytest.raises(GradientMismatchError, match="weights of body does not"):
        bs.eigenvalues(objective)
    assert bs.eigenvalues(objective, parameters="head").converged
    with pytest.warns(bs.BasinscopeWarning, match="leaves out body"):
        bs.Monitor(objective, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("seed", range(12))
def test_kinks_and_zeros_are_no_mismatch(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Linear(4, 32), nn.ReLU(), nn.MaxPool1d(2), nn.Linear(16, 16), nn.ReLU()),
        nn.Linear(16, 3),
    )
    state = {name: value * (seed % 3) for name, value in model.state_dict().items()}
    assert bs.hessian(objective_of(model, seed=seed), state).gradient.isfinite().all()


def test_the_gauss_newton_matrix_refuses_a_loss_with_weights():
    model, options = ODD["loss_with_weights_of_the_model"]()
    with pytest.raises(bs.BasinscopeError, match=r"reads head\.weight"):
        bs.eigenvalues(objective_of(model, **options), matrix="gauss-newton")


def test_threads_on_one_objective_keep_their_own_weights_and_leave_no_switch_flipped():
    models = [Plain() for _ in range(6)]
    objective, filters = objective_of(models[0]), list(warnings.filters)

    def measure(model):
        return loss_of(objective, model), bs.hessian(objective, model).loss

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(measure, models))
    for losses, model in zip(found, models, strict=True):
        assert losses == pytest.approx([F.cross_entropy(model(INPUTS), LABELS).item()] * 2)
    assert warnings.filters == filters
    with torch.autocast("cpu"):
        assert models[0](INPUTS).dtype == torch.bfloat16
