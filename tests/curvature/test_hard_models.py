from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils import checkpoint

import basinscope as bs
from tests.cases import CASES, Case, Tagger
from tests.curvature.oracles import assert_same_matrix
from tests.oracles import dense_hessian


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Net(nn.Module):
    """Two layers around `middle(layer, inputs)`."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(5, 4), nn.Linear(4, 3), middle

    def forward(self, inputs):
        return self.last(self.middle(self.first, inputs))


def activated(activation):
    return Net(lambda layer, inputs: activation(layer(inputs)))


def case_of(model):
    return Case(model, F.cross_entropy, torch.randn(24, 5), torch.randint(3, (24,)))


def twin_of(case, activation):
    twin = activated(activation)
    twin.load_state_dict(case.model.state_dict())
    return replace(case, model=twin)


def assert_hessian(case, expected, **options):
    operator = bs.hessian(case.objective(), batch_size=8, **options)
    vectors = torch.randn(operator.size, 5, dtype=torch.float64)
    assert_same_matrix(operator @ vectors, expected @ vectors)
    assert_same_matrix(operator @ vectors[:, 0], expected @ vectors[:, 0])


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]


@pytest.mark.parametrize(
    "body",
    [
        Attend,
        partial(nn.GRU, 4, 2, batch_first=True, bidirectional=True),
        partial(nn.RNN, 4, 4, 2, batch_first=True),
    ],
    ids=["fused attention", "gru", "rnn"],
)
def test_attention_and_recurrence(body):
    case = replace(CASES["tied"](), model=Tagger(body()))
    assert_hessian(case, dense_hessian(case))


def test_sparse_embeddings():
    case = CASES["tied"]()
    expected = dense_hessian(case)
    case.model.embed.sparse = True
    assert_hessian(case, expected)


@pytest.mark.parametrize("how", ["whole", "in place", "function"])
def test_compiled_models(how):
    case = case_of(activated(torch.tanh))
    expected = dense_hessian(case)
    if how == "whole":
        case.model = torch.compile(case.model, backend="aot_eager")
    elif how == "in place":
        case.model.compile(backend="aot_eager")
    else:
        squash = torch.compile(lambda x: x.tanh(), backend="aot_eager")
        case = twin_of(case, squash)
    assert_hessian(case, expected)
    assert bs.hessian(case.objective(), parameters="last").size == 15


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("memory", [None, 1])
def test_activation_checkpointing(reentrant, memory):
    def middle(layer, inputs):
        return checkpoint.checkpoint(lambda x: layer(x).tanh(), inputs, use_reentrant=reentrant)

    case, original = case_of(Net(middle)), checkpoint.CheckpointFunction
    assert_hessian(case, dense_hessian(twin_of(case, torch.tanh)), memory=memory)
    assert checkpoint.CheckpointFunction is original


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(dtype):
    case = case_of(activated(torch.tanh).to(dtype))
    case.inputs = case.inputs.to(dtype)
    assert_hessian(case, dense_hessian(case))


class TwoHeads(nn.Module):
    def __init__(self, activation=torch.tanh):
        super().__init__()
        self.trunk, self.usual, self.rare = nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(4, 3)
        self.activation = activation

    def forward(self, inputs):
        hidden, special = self.trunk(inputs), inputs[:, :1] > 5
        if not special.any():
            return self.usual(hidden)
        return torch.where(special, self.rare(self.activation(hidden)), self.usual(hidden))


def two_heads(*activation):
    case = case_of(TwoHeads(*activation))
    case.inputs[10:13, 0] = 6
    return case


@pytest.mark.parametrize("method", ["autograd", "finite-difference"])
def test_a_head_that_only_some_batches_use(method):
    case = two_heads()
    expected = dense_hessian(case)
    assert expected[-1, -1] > 0
    assert_hessian(case, expected, method=method)


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("normed", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_whose_second_derivative_pytorch_gets_wrong(normed):
    case = case_of(normed(nn.Linear(5, 3)))
    bias, gain, direction = (p.detach().double() for p in case.model.parameters())

    def loss(flat):
        bias, gain, direction = flat[:3], flat[3:6, None], flat[6:].view(3, 5)
        weight = gain * direction / direction.norm(dim=1, keepdim=True)
        return F.cross_entropy(F.linear(case.inputs.double(), weight, bias), case.targets)

    point = torch.cat([bias, gain.flatten(), direction.flatten()])
    assert_hessian(case, torch.autograd.functional.hessian(loss, point))


def test_float64_reaches_tensors_that_the_model_makes_and_a_cast_is_explained():
    case = case_of(activated(lambda x: x.tanh() @ torch.eye(4)))
    assert_hessian(case, dense_hessian(twin_of(case, torch.tanh)), dtype=torch.float64)
    casting = twin_of(case, lambda x: x.tanh().float()).objective()
    with pytest.raises(
        bs.BasinscopeError, match=r"does not run in torch.float64.*dtype=torch.float32"
    ):
        bs.spectrum(casting)
    assert torch.get_default_dtype() == torch.float32
    assert bs.spectrum(casting, dtype=torch.float32).eigenvalue.size == 39


def test_hard_sigmoid():
    case = case_of(activated(nn.Hardsigmoid(inplace=True)))
    case.inputs *= 5
    assert_hessian(case, dense_hessian(twin_of(case, lambda x: (x / 6 + 0.5).clamp(0, 1))))


def test_a_model_that_differentiates_itself():
    case = case_of(activated(torch.func.grad(lambda x: x.sin().sum())))
    assert_hessian(case, dense_hessian(twin_of(case, torch.cos)))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class OnceSine(Sine):
    backward = staticmethod(once_differentiable(Sine.backward))


class NumpySine(Sine):
    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy() * ctx.slope.numpy())


class StoredSine(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class PartlyStoredSine(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad * (0.03 * ctx.slope + 0.97 * ctx.saved_tensors[0].cos())


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask


@pytest.mark.parametrize(("custom", "plain"), [(Sine, torch.sin), (Rectifier, torch.relu)])
def test_sound_custom_functions_are_accepted(custom, plain):
    case = case_of(activated(custom.apply))
    assert_hessian(case, dense_hessian(twin_of(case, plain)))


@pytest.mark.parametrize("custom", [OnceSine, NumpySine, StoredSine, PartlyStoredSine])
def test_a_backward_that_drops_the_graph_is_named_and_differences_work(custom):
    case = case_of(activated(custom.apply))
    for matrix in ("hessian", "gauss-newton"):
        with pytest.raises(bs.BasinscopeError, match=f"^{custom.__name__} has no second.*finite-d"):
            bs.eigenvalues(case.objective(), matrix=matrix)
    assert_hessian(case, dense_hessian(twin_of(case, torch.sin)), method="finite-difference")


def test_a_dropped_graph_is_found_in_a_head_that_the_first_batch_skips():
    with pytest.raises(bs.BasinscopeError, match="StoredSine"):
        bs.eigenvalues(two_heads(StoredSine.apply).objective(), batch_size=8)


def test_a_built_in_operation_without_a_second_derivative_is_named():
    centres = torch.randn(4, 4, dtype=torch.float64)
    case = case_of(activated(lambda x: torch.cdist(x, centres.to(x), p=3)))
    with pytest.raises(bs.BasinscopeError, match=r"_cdist_backward has no second.*finite-diff"):
        bs.eigenvalues(case.objective())
    plain = twin_of(case, lambda x: (x[:, None] - centres).abs().pow(3).sum(-1).pow(1 / 3))
    assert_hessian(case, dense_hessian(plain), method="finite-difference")


def test_differences_widen_their_step_for_a_model_that_rounds_to_float32():
    case = case_of(activated(lambda x: x.float().tanh().to(x.dtype)))
    found = bs.hessian(case.objective(), method="finite-difference").dense()
    assert_same_matrix(found, dense_hessian(twin_of(case, torch.tanh)), 2e-3)


def test_differences_warn_when_no_step_is_good():
    case = case_of(activated(lambda x: x.bfloat16().tanh().to(x.dtype)))
    operator = bs.hessian(case.objective(), method="finite-difference")
    with pytest.warns(bs.BasinscopeWarning, match="only good to about"):
        operator @ torch.ones(operator.size)
