import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from basinscope import BasinscopeError
from basinscope.models import PlainNet, ShortcutNet, ZeroExpansion, half_squared_error

SMOOTH = [None, "tanh", "centred_sigmoid", "gelu", "silu", torch.expm1]


def examples(width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 11, width, dtype=torch.float64, generator=generator)


def loss_of(net, inputs, targets):
    names = [name for name, _ in net.named_parameters()]

    def loss(flat):
        weights = dict(zip(names, flat.view(-1, net.width, net.width), strict=True))
        return half_squared_error(torch.func.functional_call(net, weights, inputs), targets)

    return loss, torch.zeros(len(names) * net.width**2, dtype=torch.float64)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    width=st.integers(1, 4),
    units=st.integers(1, 3),
    pre=st.sampled_from([*SMOOTH, "relu", "sigmoid"]),
    mid=st.sampled_from(SMOOTH),
    post=st.sampled_from(SMOOTH),
    seed=st.integers(0, 99),
)
def test_the_closed_form_agrees_with_autograd(n, width, units, pre, mid, post, seed):
    net, data = ShortcutNet(width, units, n, pre=pre, mid=mid, post=post), examples(width, seed)
    expansion, (loss, zero) = ZeroExpansion(net, *data), loss_of(net, *data)
    hessian = torch.func.jacrev(torch.func.grad(loss))(zero)
    close = {"atol": 1e-10, "rtol": 0}
    torch.testing.assert_close(expansion.gradient(), torch.func.grad(loss)(zero), **close)
    torch.testing.assert_close(expansion.hessian(), hessian, **close)
    eigenvalues = torch.linalg.eigvalsh(hessian).flip(0)
    torch.testing.assert_close(expansion.eigenvalues(), eigenvalues, **close)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_the_first_derivative_along_a_ray_that_survives_is_the_nth(n):
    torch.manual_seed(n)
    net = ShortcutNet(3, 2, n, pre="relu", mid="gelu", post="centred_sigmoid", init="xavier")
    loss, _ = loss_of(net, *examples(3))
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    term, terms = loss(t * nn.utils.parameters_to_vector(net.parameters()).double()), []
    for order in range(1, n + 1):
        term = torch.autograd.grad(term, t, create_graph=True)[0] / order
        terms.append(term.item())
    predicted = ZeroExpansion(net, *examples(3)).leading_term(list(net.parameters()))
    assert abs(predicted) > 1e-5
    assert terms == pytest.approx([0] * (n - 1) + [predicted], abs=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mid": "relu"}, "mid=relu is not smooth at 0"),
        ({"post": "leaky_relu"}, "post=leaky_relu is not smooth"),
        ({"post": "elu"}, "post=elu is not smooth"),
        ({"mid": nn.ReLU(inplace=True)}, "is not smooth"),
        ({"mid": "sigmoid"}, "mid=sigmoid is 0.5 at 0"),
        ({"post": torch.cos}, "post=cos is 1 at 0"),
        ({"after": "relu"}, "after the sum"),
        ({"batchnorm": "before"}, "batch norm"),
        ({"pre": nn.PReLU()}, "parameters of its own"),
    ],
)
def test_it_says_when_a_network_is_outside_its_assumptions(options, message):
    with pytest.raises(BasinscopeError, match=message):
        ZeroExpansion(ShortcutNet(3, 2, 2, **options), *examples(3))


def test_a_single_layer_has_no_middle_to_object_to():
    assert ZeroExpansion.objections(ShortcutNet(3, 2, 1, mid="relu")) == []


def test_bad_input():
    inputs, targets = examples(3)
    with pytest.raises(BasinscopeError, match="PlainNet, not a ShortcutNet"):
        ZeroExpansion(PlainNet(3, 2), inputs, targets)
    with pytest.raises(BasinscopeError, match="one-hot"):
        ZeroExpansion(ShortcutNet(3, 2, 2), inputs, targets.argmax(1))
    with pytest.raises(BasinscopeError, match="4 matrices"):
        ZeroExpansion(ShortcutNet(3, 2, 2), inputs, targets).leading_term([torch.eye(3)])
