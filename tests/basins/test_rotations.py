import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import basinscope as bs
from basinscope.reporting.networks import alignment_panels
from tests.basins import rotated as oracle
from tests.basins.networks import Net, randomised, transformer
from tests.basins.rotated import HEADS, SIZE, WIDTH, rotated
from tests.basins.test_alignment import IMAGES, LABELS, TOKENS, outputs


def inputs_of(model):
    return IMAGES if hasattr(model, "vit") else TOKENS


def logits(model, batch):
    output = model(batch[0])
    return getattr(output, "logits", output).movedim(-1, 1), batch[1]


def objective_of(model):
    targets = LABELS if hasattr(model, "vit") else TOKENS.roll(-1, 1)
    return bs.Objective(model, cross_entropy, (inputs_of(model), targets), forward=logits)


def assert_same_function(model, first, second):
    found, expected = (outputs(model, state, inputs_of(model)) for state in (first, second))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def left_alone(result):
    """kind -> the reasons, for the symmetries that were not applied."""
    reasons = {}
    for name, note in result.symmetry_note[~result.applied].to_series().items():
        reasons[name.split(": ")[1]] = note
    return reasons


def gpt2(**settings):
    return transformer("gpt2", tie_word_embeddings=False, **settings)


COPIES = {
    "encoder": (oracle.encoder, oracle.encoder_parts),
    "gpt": (oracle.gpt, oracle.gpt_parts),
    "gpt2": (gpt2, oracle.gpt2_parts),
    "gpt2-eager": (lambda: gpt2(attn_implementation="eager"), oracle.gpt2_parts),
    "llama": (lambda: oracle.llama(attention_bias=True), oracle.llama_parts),
    "llama-eager": (lambda: oracle.llama(attn_implementation="eager"), oracle.llama_parts),
    "vit": (oracle.vit, oracle.vit_parts),
}


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "weights") for name in COPIES), ("gpt", "activations")]
)
def test_a_rotated_copy_aligns_back(name, method):
    build, parts = COPIES[name]
    model = randomised(build())
    other = rotated(model, parts)
    assert_same_function(model, other, model.state_dict())
    aligned = bs.align(objective_of(model), None, other, method=method)
    assert aligned.result.distance_before > 5 and not left_alone(aligned.result)
    torch.testing.assert_close(dict(aligned), dict(model.state_dict()), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("build", "parts", "why"),
    [
        (lambda: transformer("gpt2"), oracle.gpt2_parts, "tied"),
        (lambda: oracle.llama(tie_word_embeddings=True), oracle.llama_parts, "tied"),
        (lambda: oracle.encoder(norm_first=False), oracle.encoder_parts, "post-norm"),
    ],
)
def test_heads_align_back_where_the_stream_cannot_turn(build, parts, why):
    model = randomised(build())
    aligned = bs.align(objective_of(model), None, rotated(model, parts, stream=False))
    reasons = left_alone(aligned.result)
    assert set(reasons) == {"residual stream", "gain"} and why in reasons["residual stream"]
    torch.testing.assert_close(dict(aligned), dict(model.state_dict()), atol=1e-3, rtol=0)


def complex_rotary(x):
    angles = torch.arange(x.shape[-2])[:, None] * torch.tensor([1.0, 0.3])
    pairs = torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def heads_apart():
    def head(net, x):
        return (net.query(x) @ net.key(x).mT).softmax(-1) @ net.value(x)

    def forward(net, x):
        x = net.tokens(x)
        return net.last(x + net.out(torch.cat([each(x) for each in net.heads], -1)))

    heads = [
        Net(head, **{n: nn.Linear(WIDTH, SIZE) for n in ("query", "key", "value")}) for _ in "ab"
    ]
    layers = {"out": nn.Linear(2 * SIZE, WIDTH), "last": nn.Linear(WIDTH, 40)}
    return Net(forward, tokens=nn.Embedding(40, WIDTH), heads=nn.ModuleList(heads), **layers)


SLOPES = torch.arange(HEADS).view(-1, 1, 1) * torch.arange(7.0)
TRIED = "changed the output"


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (oracle.gpt, {}),
        (heads_apart, {}),
        (lambda: oracle.gpt(complex_rotary), {}),
        (lambda: transformer("gpt_neox", rotary_pct=0.5), {}),
        (lambda: transformer("gptj", rotary_dim=2, n_inner=20), {}),
        (lambda: oracle.gpt(torch.tanh), {"query and key": "tanh"}),
        (
            lambda: transformer("qwen3", num_key_value_heads=3, head_dim=4),
            {"query and key": "norm"},
        ),
        (lambda: transformer("bert"), {"residual stream": "gelu", "gain": ""}),
        # The graph does not show these two, and the check on outputs does.
        (lambda: oracle.gpt(lambda x: x * torch.arange(1, 5)), {"query and key": TRIED}),
        (lambda: oracle.gpt(scores_of=lambda s: s + SLOPES), {"order of heads": TRIED}),
    ],
)
def test_unrelated_networks_come_closer_and_what_is_no_symmetry_is_named(build, expected):
    model = build()
    other = copy.deepcopy(randomised(model, 1).state_dict())
    objective = objective_of(randomised(model))
    aligned, permuted = (
        bs.align(objective, None, other, continuous=each) for each in (True, False)
    )
    assert_same_function(model, aligned, other)
    assert aligned.result.distance_after < permuted.result.distance_after
    assert permuted.result.sizes["symmetry"] == 0
    reasons = left_alone(aligned.result)
    assert reasons.keys() == expected.keys()
    assert all(expected[kind] in reason for kind, reason in reasons.items())


@pytest.mark.parametrize("method", ["weights", "activations", "loss"])
def test_a_fine_tune_is_left_as_it_is(method):
    model = randomised(oracle.gpt())
    tuned = copy.deepcopy(model)
    optimizer = torch.optim.Adam(tuned.parameters(), 2e-3)
    for _ in range(10):
        optimizer.zero_grad()
        cross_entropy(tuned(TOKENS).mT, TOKENS).backward()
        optimizer.step()
    aligned = bs.align(objective_of(model), None, tuned, method=method)
    torch.testing.assert_close(dict(aligned), dict(tuned.state_dict()), atol=0, rtol=0)
    assert not aligned.result.applied.any() and aligned.result.distance_after > 0.5


def test_a_frozen_matrix_is_not_changed():
    model = randomised(oracle.gpt())
    model.blocks[0].out.requires_grad_(False)
    shared = {f"blocks.0.out.{n}": t for n, t in model.blocks[0].out.state_dict().items()}
    other = randomised(oracle.gpt(), 1).state_dict() | shared
    aligned = bs.align(objective_of(model), None, other)
    assert aligned["blocks.0.out.weight"].equal(shared["blocks.0.out.weight"])
    assert "frozen" in left_alone(aligned.result)["value and output"]
    assert aligned.result.applied.sel(symmetry="blocks.1.qkv.weight: value and output")


def test_half_precision_is_only_reordered():
    model = randomised(oracle.gpt()).bfloat16()
    other = randomised(oracle.gpt(), 1).bfloat16().state_dict()
    aligned = bs.align(objective_of(model), None, other)
    assert not aligned.result.applied.any() and "float32" in aligned.result.symmetry_note[0].item()
    assert all(
        aligned[n].flatten().sort()[0].equal(t.flatten().sort()[0]) for n, t in other.items()
    )


def test_dead_heads_and_gains_of_zero_do_no_harm():
    model, other = randomised(oracle.gpt()), randomised(oracle.gpt(), 1)
    with torch.no_grad():
        for each in (model, other):
            each.blocks[0].out.weight[:, :SIZE] = 0
        model.norm.weight[3] = model.norm.bias[3] = 0
    aligned = bs.align(objective_of(model), None, other)
    assert aligned.result.applied.all()
    assert_same_function(model, aligned, other.state_dict())


def test_a_gain_that_is_tiny_beside_its_bias_is_not_folded():
    model, other = randomised(oracle.gpt()), randomised(oracle.gpt(), 1).state_dict()
    other["norm.weight"][3], other["norm.bias"][3] = 1e-4, 0.5
    aligned = bs.align(objective_of(model), None, other)
    assert "norm.weight" in left_alone(aligned.result)["residual stream"]
    assert aligned["norm.bias"].abs().max() == 0.5


def test_merge_and_compare_see_a_rotated_copy_as_the_same_network(small_pictures):
    model = randomised(oracle.gpt())
    labels = model(TOKENS).argmax(-1)
    objective = bs.Objective(model, cross_entropy, (TOKENS, labels), forward=logits)
    copies = [rotated(model, oracle.gpt_parts, seed=seed) for seed in (0, 1)]
    assert_same_function(model, bs.merge(objective, None, *copies), model.state_dict())
    tree = bs.compare(objective, model.state_dict(), copies[0], curve=False)
    assert tree.attrs["verdict"] == "same after alignment"


def test_the_figure_says_what_was_left_alone_and_why(tmp_path):
    model = randomised(oracle.encoder(norm_first=False))
    other = randomised(oracle.encoder(norm_first=False), 1)
    bs.save(bs.align(objective_of(model), None, other).result, tmp_path / "alignment.nc")
    (panel,) = alignment_panels(bs.load(tmp_path / "alignment.nc"))
    assert "using 7 of 12 continuous symmetries" in panel.reading
    assert any("post-norm" in why for _, why in panel.table.rows)
