import copy
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.basins.symmetry import rules
from basinscope.basins.symmetry.permutations import permute, shuffled
from basinscope.basins.symmetry.symmetries import derive
from basinscope.graph.structure import record
from basinscope.objective.landscape import landscape_of
from tests.basins import networks
from tests.basins.networks import Net, randomised, transformer

GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(48, 1, 8, 8, generator=GENERATOR)
LABELS = torch.randint(10, (48,), generator=GENERATOR)
TOKENS = torch.randint(1, 40, (24, 7), generator=GENERATOR)
ROWS = IMAGES[:, 0, 0]


def next_token(model, batch):
    return model(batch[0]).logits[:, :-1].mT, batch[1][:, 1:]


def objective_of(model, inputs=IMAGES, **options):
    if hasattr(model, "config"):
        return bs.Objective(model, cross_entropy, (TOKENS, TOKENS), forward=next_token)
    return bs.Objective(model, cross_entropy, (inputs, LABELS), **options)


def outputs(model, state, inputs):
    model = copy.deepcopy(model).eval()
    model.load_state_dict(state)
    with torch.no_grad():
        output = model(inputs)
    return getattr(output, "logits", output)


def llama(**options):
    return transformer("llama", num_key_value_heads=3, tie_word_embeddings=True, **options)


COPIES = {
    "mlp": (networks.mlp, networks.shuffle_chain),
    "vgg": (networks.vgg, networks.shuffle_chain),
    "resnet": (networks.resnet, networks.shuffle_resnet),
    "mobile": (networks.mobile, networks.shuffle_mobile),
    "gpt2": (lambda: transformer("gpt2"), networks.shuffle_gpt2),
    "gpt2-eager": (lambda: transformer("gpt2", attn_implementation="eager"), networks.shuffle_gpt2),
    "llama": (llama, networks.shuffle_llama),
    "llama-eager": (lambda: llama(attn_implementation="eager"), networks.shuffle_llama),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_permuted_copy_aligns_back_to_a_barrier_of_zero(name):
    build, shuffle = COPIES[name]
    model = randomised(build())
    inputs = TOKENS if hasattr(model, "config") else IMAGES
    original, permuted = model.state_dict(), shuffle(model)
    expected = outputs(model, original, inputs)
    torch.testing.assert_close(outputs(model, permuted, inputs), expected, atol=1e-4, rtol=1e-4)
    objective = objective_of(model)
    aligned = bs.align(objective, None, permuted)
    torch.testing.assert_close(dict(aligned), dict(original), rtol=0, atol=0)
    assert aligned.result.distance_before > 1 and aligned.result.distance_after == 0
    assert abs(bs.line(objective, None, aligned, points=3).barrier) < 1e-6


@pytest.mark.parametrize("name", ["mlp", "resnet", "mobile", "gpt2", "llama"])
def test_activations_recover_a_permuted_copy(name):
    build, shuffle = COPIES[name]
    model = randomised(build())
    inputs = TOKENS if hasattr(model, "config") else IMAGES
    aligned = bs.align(objective_of(model), None, shuffle(model), method="activations")
    # Units that never fire cannot be told apart, so compare the function half way.
    middle = {key: (aligned[key] + value) / 2 for key, value in model.state_dict().items()}
    expected = outputs(model, model.state_dict(), inputs)
    torch.testing.assert_close(outputs(model, middle, inputs), expected, atol=1e-4, rtol=1e-4)


def test_one_hidden_layer_gets_the_best_of_all_orders():
    def build():
        return nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 10))

    a, b = (randomised(build(), seed).state_dict() for seed in (0, 1))
    units = [torch.cat([s["0.weight"], s["0.bias"][:, None], s["2.weight"].T], 1) for s in (a, b)]
    best = min(permutations(range(5)), key=lambda order: (units[0] - units[1][list(order)]).norm())
    aligned = bs.align(objective_of(build(), ROWS), a, b)
    assert torch.equal(aligned["0.bias"], b["0.bias"][list(best)])


@pytest.mark.parametrize("method", ["weights", "activations"])
def test_every_shared_case_keeps_its_loss(case, method):
    objective = case.objective()
    here = landscape_of(objective).point()
    other = here | {
        name: here[name] + 0.5 * torch.randn(here[name].shape, generator=GENERATOR)
        for name in landscape_of(objective).layout.names
    }
    aligned = bs.align(objective, None, other, method=method)
    after, before = (float(objective.evaluate(weights).loss) for weights in (aligned, other))
    assert after == pytest.approx(before, rel=1e-4)
    assert not any("changed the output" in reason for reason in aligned.result.fixed_reason.values)


STEPS = {
    "relu": torch.relu,
    "square": lambda x: x * x,
    "norm": lambda x: functional.layer_norm(x, (12,)),
    "groups of 3": lambda x: functional.group_norm(x, 4),
    "groups of 4": lambda x: functional.group_norm(x, 3),
    "softmax of 4": lambda x: x.view(-1, 3, 4).softmax(2).flatten(1),
    "softmax across": lambda x: x.view(-1, 3, 4).softmax(1).flatten(1),
    "centre across": lambda x: (y := x.view(-1, 2, 6)).sub(0.5 * y.mean(1, True)).flatten(1),
    "shuffle": lambda x: x.view(-1, 3, 4).mT.flatten(1),
    "swap": lambda x: torch.cat([x[:, 4:], x[:, :4]], 1),
    "swap and add": lambda x: x + torch.cat([x[:, 8:], x[:, :8]], 1),
    "gate": lambda x: functional.glu(x).repeat(1, 2),
    "pad": lambda x: x + functional.pad(x[:, :6], (3, 3)),
    "shift": lambda x: x + functional.pad(x[:, 1:], (0, 1)),
    "outer": lambda x: ((y := x.view(-1, 3, 4)) @ y.mT @ y).flatten(1).tanh(),
    "write": lambda x: (y := x.clone(), y[:, :6].mul_(x[:, 6:]))[0],
    "fill": lambda x: (y := torch.zeros_like(x), y[:, 2:8].copy_(x[:, :6]))[0] + x,
    "stack": lambda x: torch.stack(x.chunk(2, 1), 2).flatten(1),
    "largest": lambda x: x - x.max(1, keepdim=True).values,
    "position": lambda x: x + x.argmax(1, keepdim=True),
    "partial sums": lambda x: torch.cat([x[:, :6].cumsum(1), x[:, 6:]], 1),
}


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4))
def test_whatever_is_derived_is_a_symmetry(names):
    def forward(net, x):
        x = net.first(x)
        for name in names:
            x = STEPS[name](x).contiguous()
        return net.last(x)

    model = randomised(Net(forward, first=nn.Linear(8, 12), last=nn.Linear(12, 3))).double()
    state, x = model.state_dict(), ROWS[:5].double()
    symmetries = derive([record(model, lambda: model(x), x)])
    orders = shuffled(symmetries.groups, torch.Generator().manual_seed(0))
    permuted = permute(state, symmetries.blocks, orders)
    torch.testing.assert_close(outputs(model, permuted, x), outputs(model, state, x))


def two_hidden(between):
    def forward(net, x):
        return net.c(net.b(between(net.a(x))).tanh())

    return Net(forward, a=nn.Linear(8, 9), b=nn.Linear(9, 9), c=nn.Linear(9, 10))


def aligned_pair(model, **options):
    other = copy.deepcopy(randomised(model, 1).state_dict())
    aligned = bs.align(objective_of(randomised(model), ROWS, **options), None, other)
    torch.testing.assert_close(outputs(model, aligned, ROWS), outputs(model, other, ROWS))
    return other, aligned


def test_axes_that_reach_an_unknown_operation_stay_and_are_listed(tmp_path):
    other, aligned = aligned_pair(two_hidden(lambda x: torch.fft.fft(x).real))
    assert torch.equal(aligned["a.weight"], other["a.weight"])
    assert not torch.equal(aligned["b.bias"], other["b.bias"])
    bs.save(aligned.result, tmp_path / "alignment.nc")
    result = bs.load(tmp_path / "alignment.nc")
    assert list(result.fixed.values) == ["a.weight[0]", "a.bias[0]", "b.weight[1]"]
    assert "fft" in result.fixed_reason.values[0]


def test_a_wrong_rule_is_caught_on_real_inputs(monkeypatch):
    monkeypatch.setitem(rules._RULES, "cumsum", rules._RULES["relu"])
    other, aligned = aligned_pair(two_hidden(lambda x: x.cumsum(1)))
    assert not torch.equal(aligned["b.bias"], other["b.bias"])
    assert "changed the output" in aligned.result.fixed_reason.sel(fixed="a.bias[0]").item()


def test_a_model_that_gives_only_its_loss_is_checked_by_its_logits():
    model = llama()
    objective = bs.Objective(model, None, [{"input_ids": TOKENS, "labels": TOKENS}])
    result = bs.align(objective, None, networks.shuffle_llama(model)).result
    assert result.distance_after == 0 and 0 < result.output_error < 1e-5
    assert {name.split(".")[-2] for name in result.fixed.values} == {"q_proj", "k_proj"}


def test_a_head_that_one_batch_uses_moves_with_its_trunk():
    def forward(net, x):
        hidden = net.trunk(x).tanh()
        return net.rare(hidden) if torch.equal(x, ROWS[8:12]) else net.usual(hidden)

    heads = {name: nn.Linear(9, 10) for name in ("usual", "rare", "never")}
    model = Net(forward, trunk=nn.Linear(8, 9), **heads)
    model.never.requires_grad_(False)
    other, aligned = aligned_pair(model, batch_size=4)
    assert aligned.result.moved.sum() > 0
    rare = ROWS[8:12]
    torch.testing.assert_close(outputs(model, aligned, rare), outputs(model, other, rare))
    assert list(aligned.result.unused.values) == ["never.weight", "never.bias"]


def test_a_head_that_no_batch_runs_still_computes_what_it_did():
    model = two_hidden(torch.tanh)
    model.spare = nn.Linear(model.a.out_features, 2)
    with pytest.warns(bs.BasinscopeWarning, match="may feed spare.weight"):
        other, aligned = aligned_pair(model)

    def spare(state):
        hidden = nn.functional.linear(ROWS, state["a.weight"], state["a.bias"]).tanh()
        return nn.functional.linear(hidden, state["spare.weight"], state["spare.bias"])

    torch.testing.assert_close(spare(aligned), spare(other))


def test_rows_that_the_data_does_not_reach_stay():
    model = Net(
        lambda net, x: net.head((x[:, :, None] + net.positions[: x.shape[1]]).tanh().mean(1)),
        positions=nn.Parameter(torch.zeros(20, 6)),
        head=nn.Linear(6, 10),
    )
    other, aligned = aligned_pair(model)
    assert aligned.result.moved.sum() > 0
    assert torch.equal(aligned["positions"].sort().values, other["positions"].sort().values)


def test_a_frozen_base_stays_in_its_order():
    model = randomised(two_hidden(torch.tanh))
    model.a.requires_grad_(False)
    shuffler = networks.Shuffler(model)
    order = shuffler.order(9)
    shuffler.outputs("b", order)
    shuffler.inputs("c", order)
    result = bs.align(objective_of(model, ROWS), None, shuffler.state).result
    assert list(result.group.values) == ["b.weight[0]"] and result.distance_after == 0


def pooled_channels_last():
    layers = [nn.Conv2d(1, 4, 3), nn.PReLU(4), nn.Conv2d(4, 5, 3), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(5, 3))
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("build", "inputs", "groups"),
    [
        (lambda: bs.models.lstm(40, width=0.03), TOKENS, 3),
        (pooled_channels_last, IMAGES, 2),
        (lambda: transformer("bert"), TOKENS, 9),
        (lambda: transformer("gpt_neox"), TOKENS, 9),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), IMAGES[:, 0], 3),
        (lambda: nn.Sequential(*(nn.ConvTranspose2d(n, 4, 2) for n in (1, 4, 4))), IMAGES, 2),
    ],
)
def test_other_architectures_have_their_symmetries(build, inputs, groups):
    model = randomised(build())
    symmetries = derive([record(model, lambda: model(inputs), inputs)])
    assert len(symmetries.groups) == groups
    objective = bs.Objective(model, None, (inputs, inputs), forward=mean_square)
    orders = shuffled(symmetries.groups, torch.Generator().manual_seed(0))
    permuted = landscape_of(objective).state_dict(
        permute(landscape_of(objective).point(), symmetries.blocks, orders)
    )
    expected = outputs(model, model.state_dict(), inputs)
    torch.testing.assert_close(outputs(model, permuted, inputs), expected, atol=1e-4, rtol=1e-4)
    assert bs.align(objective, None, permuted).result.distance_after == 0


def mean_square(model, batch):
    output = model(batch[0])
    return getattr(output, "logits", output).square().flatten(1).mean(1)


def test_the_state_dict_saves_as_a_plain_one_and_the_inputs_are_untouched(tmp_path):
    model = randomised(networks.resnet()).train()
    other = networks.shuffle_resnet(model)
    before, random = copy.deepcopy((model.state_dict(), other)), torch.get_rng_state()
    torch.save(bs.align(objective_of(model), None, other), tmp_path / "aligned.pt")
    torch.testing.assert_close(torch.load(tmp_path / "aligned.pt", weights_only=True), before[0])
    torch.testing.assert_close((model.state_dict(), other), before, rtol=0, atol=0)
    assert model.training and torch.equal(torch.get_rng_state(), random)


def test_bad_input_is_named():
    model = networks.mlp()
    broken = model.state_dict() | {"3.bias": torch.full((24,), torch.nan)}
    with pytest.raises(bs.BasinscopeError, match=r"3\.bias holds NaN or infinity in other"):
        bs.align(objective_of(model), None, broken)
    with pytest.raises(bs.BasinscopeError, match="'weights', 'activations'"):
        bs.align(objective_of(model), None, None, method="best")
