"""Each kind of checkpoint gives the loss that its own library gives it, or is refused by cause."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import basinscope as bs
from basinscope.basins.merging.adapters import folded
from basinscope.integrations.hub import hub_objective
from basinscope.integrations.hub_models import hub_weights
from basinscope.objective.landscape import landscape_of
from basinscope.runtime.switches import seeded
from tests.cli.test_commands import summary_of
from tests.integrations.test_hub import (
    TEXT,
    WORDS,
    build,
    peft,
    tokenizers,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
TOKENS = torch.tensor([[WORDS.index(word) for word in TEXT.split()]])


def save(model, folder, words=WORDS, **options):
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[unk]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[pad]")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder, **options)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, **LAYERS, **settings})


def tuned(base, config, seed=1):
    with seeded(seed):
        model = peft.get_peft_model(load(base) if isinstance(base, str) else base, config)
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def own_loss(model, tokens=TOKENS):
    return pytest.approx(model(input_ids=tokens, labels=tokens).loss.item(), rel=1e-4)


def loss(objective, weights=None):
    return float(objective.evaluate(weights).loss)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Some bases, and an objective on each."""
    folder = tmp_path_factory.mktemp("kinds")
    (folder / "text.txt").write_text(TEXT)
    bases = {
        "llama": build("LlamaForCausalLM", attention_bias=True),
        "other": build("LlamaForCausalLM", seed=5, attention_bias=True),
        "tied": build("LlamaForCausalLM", tie_word_embeddings=True),
        "gpt2": build("GPT2LMHeadModel"),
    }
    for name, model in bases.items():
        save(model, folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        save(tuned("llama", lora(), seed=2), "lora")
        yield {name: hub_objective(name, "text.txt") for name in ("llama", "tied", "gpt2", "lora")}


ADAPTERS = {
    "lora": ("llama", lambda: lora()),
    "rslora": ("llama", lambda: lora(use_rslora=True, lora_alpha=3)),
    "patterns": ("llama", lambda: lora(rank_pattern={"q_proj": 3}, alpha_pattern={"v_proj": 1})),
    "other layers": ("llama", lambda: lora(r=4, target_modules=["embed_tokens", "up_proj"])),
    "saved modules": ("llama", lambda: lora(modules_to_save=["lm_head", "norm"])),
    "trainable tokens": ("llama", lambda: lora(trainable_token_indices=[5, 6])),
    "biases": ("llama", lambda: lora(lora_bias=True, bias="all")),
    "dora": ("llama", lambda: lora(use_dora=True)),
    "pissa": ("llama", lambda: lora(init_lora_weights="pissa")),
    "olora": ("llama", lambda: lora(init_lora_weights="olora")),
    "ia3": ("llama", lambda: peft.IA3Config(**LAYERS, feedforward_modules=["v_proj"])),
    "loha": ("llama", lambda: peft.LoHaConfig(r=2, **LAYERS)),
    "lokr": ("llama", lambda: peft.LoKrConfig(r=2, **LAYERS)),
    "oft": ("llama", lambda: peft.OFTConfig(r=2, oft_block_size=0, **LAYERS)),
    "vera": ("llama", lambda: peft.VeraConfig(r=2, **LAYERS)),
    "adalora": ("llama", lambda: peft.AdaLoraConfig(init_r=2, total_step=9, **LAYERS)),
    "other base": ("other", lambda: lora()),
    "conv1d": ("gpt2", lambda: lora(target_modules=["c_attn"], fan_in_fan_out=True)),
    "tied embedding": ("tied", lambda: lora(target_modules=["embed_tokens"])),
    "tied head": ("tied", lambda: lora(target_modules=["lm_head"])),
    "saved tied head": ("tied", lambda: lora(modules_to_save=["lm_head"])),
    "kept tied": ("tied", lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True)),
    "tied tokens": ("tied", lambda: lora(trainable_token_indices=[5, 6])),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_keeps_its_loss_however_it_is_read(kind, home, tmp_path):
    base, config = ADAPTERS[kind]
    model = tuned(base, config())
    model.save_pretrained(tmp_path)
    expected = own_loss(model.get_base_model())
    whole = home.get(base, home["llama"])
    assert loss(whole) != expected
    assert loss(whole, tmp_path) == expected
    assert loss(whole, hub_weights(tmp_path, like=whole.model)) == expected
    if whole is home["llama"]:
        assert loss(home["lora"], tmp_path) == expected
        assert loss(home["lora"], model) == expected
        assert loss(whole) == own_loss(load("llama"))  # Reading has left the model as it was.


@pytest.mark.parametrize("kind", ["dora", "saved modules", "loha", "vera", "adalora", "tied head"])
def test_folding_for_a_merge_keeps_the_function_and_empties_the_adapter(kind, home, tmp_path):
    base, config = ADAPTERS[kind]
    first, second = (tuned(base, config(), seed) for seed in (1, 2))
    first.save_pretrained(tmp_path / "first")
    second.save_pretrained(tmp_path / "second")
    objective = hub_objective(tmp_path / "first", "text.txt", checkpoints=[tmp_path / "second"])
    point = folded(landscape_of(objective).point(tmp_path / "second"), objective.model)
    assert loss(objective, point) == own_loss(second.get_base_model())
    layer = config().target_modules.pop()
    name = next(name for name in point if f"{layer}.base_layer.weight" in name)
    merged = second.merge_and_unload().state_dict()
    plain = name.removeprefix("base_model.model.").replace(".base_layer", "")
    torch.testing.assert_close(point[name], merged[plain])


def test_a_model_that_cannot_hold_an_untied_merge_refuses_it(home, tmp_path):
    models = [tuned("tied", lora(target_modules=["embed_tokens"]), seed) for seed in (1, 2)]
    objective = bs.Objective(models[0], None, [{"input_ids": TOKENS, "labels": TOKENS}])
    with pytest.raises(bs.BasinscopeError, match="are tied"):
        bs.best_merge(objective, *models)
    with pytest.raises(bs.BasinscopeError, match="tied in the model"):
        bs.merge(home["tied"], *models)


def test_an_adapter_in_half_precision_or_merged_in_place(home, tmp_path):
    model = tuned("llama", lora())
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16() if "lora_" in name else parameter.data
    model.save_pretrained(tmp_path)
    expected = own_loss(model.float())
    assert loss(home["llama"], tmp_path) == loss(home["lora"], tmp_path) == expected
    model.merge_adapter()
    assert loss(home["lora"], model) == expected


def test_adapters_that_cannot_be_read(home, tmp_path):
    prompt = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned("llama", prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(bs.BasinscopeError, match="prompt adapter"):
        loss(home["llama"], tmp_path / "prompt")
    changes = {
        "trained on the base gone": {"base_model_name_or_path": "gone"},
        "Megatron": {"megatron_config": {"a": 1}},
        "k_proj": {"target_modules": ["q_proj", "v_proj", "k_proj"]},
    }
    for cause, change in changes.items():
        file = shutil.copytree("lora", tmp_path / cause) / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        with pytest.raises(bs.BasinscopeError, match=cause):
            loss(home["lora"], file.parent)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"rope_theta": 3.0}, "rope_theta"),
        ({"num_attention_heads": 1}, "=8 where the model has 4"),
        ({"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ({"tie_word_embeddings": True}, None),
        ({"max_position_embeddings": 64, "attention_dropout": 0.5, "note": "mine"}, None),
    ],
)
def test_settings_count_if_they_change_the_outputs(settings, cause, home, tmp_path):
    model = build("LlamaForCausalLM", seed=1, attention_bias=True, **settings)
    save(model, tmp_path)
    objective = home["llama"]
    for read in (
        lambda: tmp_path,
        lambda: model,
        lambda: hub_weights(tmp_path, like=objective.model),
    ):
        if cause is None:
            assert loss(objective, read()) == own_loss(model)
        else:
            with pytest.raises(bs.BasinscopeError, match=cause):
                loss(objective, read())


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 1e4}}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("kind", "shared", "changed", "cause"),
    [
        ("Llama", {}, DYNAMIC, "rope_parameters"),
        ("Llama", DYNAMIC, {"max_position_embeddings": 90}, "max_position_embeddings=90"),
        ("Mistral", {"sliding_window": None}, {"sliding_window": 40}, "sliding_window=40"),
        ("Qwen2", WINDOW, {"max_window_layers": 0}, "layer_types"),
        ("Qwen2", {}, {"max_window_layers": 70}, None),
    ],
)
def test_settings_that_act_only_on_long_inputs_count(kind, shared, changed, cause):
    shared = {"max_position_embeddings": 48, "num_key_value_heads": 1} | shared
    model, theirs = (
        build(f"{kind}ForCausalLM", **copy.deepcopy(each)) for each in (shared, shared | changed)
    )
    tokens = torch.randint(4, len(WORDS), (1, 80))
    objective = bs.Objective(model, None, [{"input_ids": tokens, "labels": tokens}])
    assert theirs(tokens).logits.equal(model(tokens).logits) == (cause is None)
    if cause is None:
        assert loss(objective, theirs) == own_loss(theirs, tokens)
    else:
        with pytest.raises(bs.BasinscopeError, match=cause):
            loss(objective, theirs)


@pytest.mark.parametrize("running", ["default", "spare"])
def test_a_model_with_an_idle_adapter_takes_others_and_keeps_it(running, home, tmp_path):
    model = tuned("llama", lora())
    model.add_adapter("spare", lora(r=3, target_modules=["k_proj"], init_lora_weights=False))
    model.set_adapter(running)
    objective = bs.Objective(model.eval(), None, [{"input_ids": TOKENS, "labels": TOKENS}])
    for theirs in (tuned("llama", lora(r=4), seed=3), tuned("llama", lora(), seed=4)):
        theirs.save_pretrained(tmp_path)
        assert loss(objective, tmp_path) == own_loss(theirs) == loss(objective, theirs)
    own, idle = model.state_dict(), ".spare." if running == "default" else ".default."
    point = folded(landscape_of(objective).point(theirs), model)
    assert all(point[name].equal(own[name]) for name in own if idle in name)
    assert loss(objective, point) == own_loss(theirs)


def test_an_untied_or_a_whole_model_fits_a_tied_or_an_adapted_one(home, tmp_path):
    model = build("LlamaForCausalLM", seed=1)
    assert loss(home["tied"], save(model, tmp_path)) == own_loss(model)
    assert loss(home["lora"], "other") == own_loss(load("other"))


def test_tokens_are_matched_by_name(home, tmp_path):
    model, order = load("other"), [*range(5), *reversed(range(5, len(WORDS)))]
    expected = own_loss(model)
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.data = table.weight.data[order]
    assert loss(home["llama"], save(model, tmp_path, [WORDS[n] for n in order])) == expected
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own_code))
    assert loss(home["llama"], tmp_path) == expected
    with pytest.raises(bs.BasinscopeError, match="has the token 'z' in place of the token"):
        loss(home["llama"], save(model, tmp_path, [*WORDS[:-1], "z"]))


@pytest.mark.parametrize("as_adapter", [False, True])
@pytest.mark.parametrize("base", ["llama", "tied"])
def test_a_grown_vocabulary_in_either_direction(base, as_adapter, home, tmp_path):
    grown, old = load(base), len(WORDS)
    grown.resize_token_embeddings(old + 3, mean_resizing=False)  # Two tokens, and padding.
    grown.lm_head.weight.data += 0.1
    head = grown.lm_head.weight.detach().clone()
    grown = (
        tuned(grown, lora(modules_to_save=["embed_tokens"] if base == "llama" else None))
        if as_adapter
        else grown
    )
    save(grown, tmp_path, [*WORDS, "x", "y"])
    assert loss(hub_objective(tmp_path, "text.txt")) == own_loss(grown)
    assert loss(home[base], tmp_path) == own_loss(grown)
    roomy = hub_objective(base, "text.txt", checkpoints=[tmp_path])
    assert loss(roomy, tmp_path) == own_loss(grown)
    with pytest.warns(bs.BasinscopeWarning, match="has 16 tokens and the model 13"):
        assert hub_weights(tmp_path, like=home[base].model)["lm_head.weight"].equal(head[:old])
    with pytest.warns(bs.BasinscopeWarning, match="has 13 tokens and the model 16"):
        filled = hub_weights(base, like=roomy.model)["lm_head.weight"]
    assert filled.equal(torch.cat([load(base).lm_head.weight, head[old:]]))


def test_classes_are_matched_by_name(tmp_path):
    def classifier(*names):
        return build("BertForSequenceClassification", id2label=dict(enumerate(names)))

    model, theirs = classifier("bad", "neutral", "good"), classifier("GOOD", "bad", "neu")
    batch = {"input_ids": TOKENS[0, :24].view(3, 8), "labels": torch.tensor([0, 1, 2])}
    objective = bs.Objective(model, None, [batch])
    expected = theirs(batch["input_ids"], labels=torch.tensor([1, 2, 0])).loss.item()
    assert loss(objective, save(theirs, tmp_path)) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(bs.BasinscopeError, match="which is which"):
        loss(objective, classifier("low", "middle", "high"))
    # An adapter's own head is not numbered as the head of its base was.
    base = type(theirs).from_pretrained(tmp_path)
    adapted = tuned(base, lora(target_modules=["query"], task_type="SEQ_CLS"))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(**batch).loss.item()
    assert loss(objective, tmp_path / "adapter") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("base", "stale"),
    [
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.position_ids"]),
    ],
)
def test_buffers_that_older_versions_saved_are_passed_over(base, stale, home, tmp_path):
    model = copy.deepcopy(home[base].model)
    model.lm_head.weight.data *= 2
    state = model.state_dict() | dict.fromkeys(stale, torch.ones(2))
    assert loss(home[base], state) == own_loss(model)
    shutil.copy(Path(base, "config.json"), tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert loss(home[base], tmp_path) == own_loss(model)


def test_a_line_between_adapters_of_other_ranks_passes_through_their_mean(home, tmp_path):
    first, second = tuned("llama", lora(), seed=2), tuned("llama", lora(r=4, use_dora=True))
    second.save_pretrained(tmp_path)
    ends, mean = [model.merge_and_unload() for model in (first, second)], load("llama")
    a, b = (model.state_dict() for model in ends)
    mean.load_state_dict({name: (a[name] + b[name]) / 2 for name in a})
    for objective in (home["llama"], home["lora"]):
        found = bs.line(objective, "lora", tmp_path, points=3).loss.values.tolist()
        assert found == [own_loss(ends[0]), own_loss(mean), own_loss(ends[1])]


@pytest.mark.filterwarnings("ignore:head has 13 tokens and the model 14")
def test_the_command_makes_room_for_an_untied_head_and_added_tokens(home, tmp_path):
    grown = load("tied")
    grown.resize_token_embeddings(len(WORDS) + 1, mean_resizing=False)
    parents = [tuned("tied", lora(target_modules=["lm_head"])), tuned(grown, lora())]
    save(parents[0], tmp_path / "tuned/head")
    save(parents[1], tmp_path / "tuned/grown", [*WORDS, "x"])
    summary = summary_of(f"merge hf:tied {tmp_path}/tuned --text text.txt --out {tmp_path}/mean")
    losses = {each["name"]: each["loss"] for each in summary["networks"]}
    assert losses["grown"] == own_loss(parents[1])
    assert losses["merged"] == own_loss(load(tmp_path / "mean"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "mean")("x").input_ids == [13]


def test_a_trained_batch_norm_needs_its_own_statistics():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    parts = model, torch.nn.functional.cross_entropy, (torch.randn(8, 3), torch.arange(8) % 2)
    bare = {name: parameter + 1 for name, parameter in model.named_parameters()}
    with (
        pytest.warns(bs.BasinscopeWarning),
        pytest.raises(bs.BasinscopeError, match="but no 1"),
    ):
        bs.Objective(*parts).evaluate(bare)
