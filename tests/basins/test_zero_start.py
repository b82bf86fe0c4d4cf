import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from basinscope import BasinscopeError, BasinscopeWarning, datasets, models, zero_start
from basinscope.training.loop import initialise, train
from tests.basins.networks import Net, mlp, resnet, transformer

ROWS = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
IMAGES = ROWS.view(2, 1, 8, 8)
TOKENS = torch.arange(1, 15).view(2, 7)


def residual(*layers):
    return Net(lambda net, x: x + net.body(x), body=nn.Sequential(*layers))


def linear():
    return nn.Linear(8, 8)


def changed(model, before):
    return {name for name, t in model.state_dict().items() if not torch.equal(t, before[name])}


def test_a_resnet_has_its_last_gains_scaled_and_nothing_else():
    model = initialise(resnet, 0).train()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    changes = zero_start(model, IMAGES)
    assert list(changes) == [f"blocks.{n}" for n in range(4)]
    assert changed(model, before) == {f"blocks.{n}.norm2.weight" for n in range(4)}
    torch.testing.assert_close(model.blocks[2].norm2.weight.detach(), torch.full((12,), 0.01))
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("layers", "scaled"),
    [
        (lambda: [linear()], [0]),
        (lambda: [linear(), nn.ReLU(), linear()], [0, 2]),
        (lambda: [linear(), nn.Tanh(), linear(), nn.Tanh(), linear(), nn.Dropout()], [4]),
        (lambda: [linear(), nn.LayerNorm(8), nn.ReLU(), linear()], [3]),
        (lambda: [linear(), nn.ReLU(), linear(), nn.RMSNorm(8)], [3]),
    ],
)
def test_the_model_starts_near_the_identity(layers, scaled):
    model = initialise(lambda: nn.Sequential(*(residual(*layers()) for _ in range(3))), 0).eval()
    assert (model(ROWS) - ROWS).norm() > 0.15 * ROWS.norm()
    changes = zero_start(model, ROWS)
    assert (model(ROWS) - ROWS).norm() < 0.03 * ROWS.norm()
    assert {name.split(".")[2] for name in changes["1.body" + ".0" * (scaled == [0])].tensors} == {
        str(number) for number in scaled
    }


def test_the_sizes_reported_are_those_of_the_branch():
    model = Net(lambda net, x: net.body(x).add_(x), body=linear())
    before = float((model.body(ROWS).norm() / ROWS.norm()).detach())
    change = zero_start(model, ROWS, scale=0.1)["body"]
    assert (change.before, change.after) == pytest.approx((before, before / 10), rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_at_scale_zero_a_transformer_passes_on_its_embeddings(family, attention):
    model = transformer(family, attn_implementation=attention).eval()
    batch = {"input_ids": TOKENS, "attention_mask": (TOKENS < 13).long()}
    assert len(zero_start(model, batch, scale=0)) == (2 if family == "gpt_neox" else 4)
    hidden = model(**batch, output_hidden_states=True).hidden_states
    assert torch.equal(hidden[0], hidden[1])


def test_at_scale_zero_two_layers_still_have_a_gradient():
    model = residual(linear(), nn.Tanh(), linear())
    zero_start(model, ROWS, scale=0)
    model(ROWS).square().sum().backward()
    assert torch.equal(model(ROWS), ROWS) and model.body[2].weight.grad.norm() > 1


def test_a_gate_is_left_alone_and_a_shared_block_is_scaled_once():
    def forward(net, x):
        for _ in range(3):
            out = net.body(x)
            x = x + net.gate(out.mean(1, keepdim=True)).sigmoid() * out
        return x

    model = Net(forward, body=linear(), gate=nn.Linear(1, 1))
    before = copy.deepcopy(model.state_dict())
    assert len(zero_start(model, ROWS)) == 1
    assert changed(model, before) == {"body.weight", "body.bias"}
    torch.testing.assert_close(model.body.weight.detach(), 0.01 * before["body.weight"])


def test_a_deep_network_trains_where_it_did_not():
    def build():
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16))
        for _ in range(24):
            model.append(residual(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)))
            nn.init.kaiming_normal_(model[-1].body[0].weight)
            nn.init.kaiming_normal_(model[-1].body[2].weight)
        return model.append(nn.Linear(16, 10))

    inputs, targets = data = datasets.load("digits", examples=512)

    def final_loss(rate, near_zero):
        model = initialise(build, 0)
        if near_zero:
            zero_start(model, inputs[:4])
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
        train(model, optimizer, cross_entropy, data, epochs=16, batch_size=64, order_seed=0)
        return float(cross_entropy(model(inputs), targets).detach().nan_to_num(100))

    assert final_loss(0.02, near_zero=True) < 0.5
    assert min(final_loss(rate, near_zero=False) for rate in (2e-2, 2e-4, 2e-6)) > 2


def test_branches_keeps_to_names_or_modules():
    model = models.resnet(14, channels=1)
    assert list(zero_start(model, IMAGES, branches="stage2")) == ["stage2.0", "stage2.1"]
    assert list(zero_start(model, IMAGES, branches=[model.stage1[1]])) == ["stage1.1"]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(BasinscopeError, match=r"'stem'.*The branches are 'stage1.0'"):
        zero_start(model, IMAGES, branches=["stage3", "stem"])
    assert not changed(model, before)


@pytest.mark.parametrize(
    ("build", "example", "options", "message"),
    [
        (mlp, IMAGES, {}, "no residual branch"),
        (lambda: models.lstm(15, width=0.03), TOKENS, {}, "no residual branch"),
        (resnet, ROWS, {}, "does not run on example"),
        (resnet, None, {}, "no tensor"),
        (resnet, IMAGES, {"scale": -1}, "scale is -1"),
        (lambda: residual(linear(), nn.RMSNorm(8, elementwise_affine=False)), ROWS, {}, "gain"),
        (lambda: residual(linear().requires_grad_(False)), ROWS, {}, "frozen"),
    ],
)
def test_what_cannot_be_done_is_refused(build, example, options, message):
    with pytest.raises(BasinscopeError, match=message):
        zero_start(build(), example, **options)


def test_a_branch_that_stays_large_is_named():
    with pytest.warns(BasinscopeWarning, match="'body.0' is still not small"):
        zero_start(residual(linear(), nn.Sigmoid()), ROWS)
    gainless = residual(linear(), nn.LayerNorm(8, elementwise_affine=False))
    with pytest.warns(BasinscopeWarning, match="size of '1.body.0'"):
        assert list(zero_start(nn.Sequential(residual(linear()), gainless), ROWS)) == ["0.body.0"]
