"""Tiny models built from a config, against the losses that transformers itself computes."""

import json
import shutil
import weakref
from functools import partial

import pytest
import torch

import basinscope as bs
from basinscope.integrations.hub.examples import Prose, causal_examples, masked_examples
from basinscope.integrations.hub.objectives import hub_objective
from basinscope.integrations.hub_models import hub_weights
from basinscope.objective.landscape import landscape_of
from basinscope.training.loop import initialise

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
peft = pytest.importorskip("peft")

SPECIAL = {f"{name}_token": f"[{name}]" for name in ("pad", "unk", "cls", "sep", "mask")}
WORDS = [*SPECIAL.values(), *"abcdefgh"]
TEXT = " ".join("abacadbeefcadgehagbadface")
REVIEWS = [("a b c d e", 1), ("f", 0), ("g h a", 2), ("b b", 0), ("c a f e", 1)]
SHARED = {"vocab_size": len(WORDS), "initializer_range": 0.5, "pad_token_id": 0}
SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def word_tokenizer(template="$A"):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[unk]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("[cls]", 2), ("[sep]", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **SPECIAL
    )


def numbers(text):
    return [WORDS.index(word) for word in text.split()]


def build(architecture, seed=0, **settings):
    kind = getattr(transformers, architecture)
    config = kind.config_class(**(SHARED | SIZES | {"intermediate_size": 16} | settings))
    return initialise(lambda: kind(config), seed).eval()


def save(model, folder, template="$A"):
    model.save_pretrained(folder)
    word_tokenizer(template).save_pretrained(folder)
    return folder


def with_lora(folder, kind, task):
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type=task
    )
    return initialise(lambda: peft.get_peft_model(kind(folder), config), 0).eval()


def causal_loss(model, window):
    """One unpadded window at a time, shifted by transformers."""
    tokens = torch.tensor([numbers(TEXT)])
    pieces = [tokens[:, at : at + window + 1] for at in range(0, tokens.numel() - 1, window)]
    total = sum(model(p, labels=p).loss.item() * (p.numel() - 1) for p in pieces)
    return total / (tokens.numel() - 1)


def classifier_loss(model, before=(), after=()):
    rows = [([*before, *numbers(text), *after], label) for text, label in REVIEWS]
    losses = [model(torch.tensor([x]), labels=torch.tensor([y])).loss.item() for x, y in rows]
    return sum(losses) / len(losses)


def loss_of(objective, weights=None):
    return pytest.approx(float(objective.evaluate(weights).loss), rel=1e-5)


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text(TEXT)
    return tmp_path / "story.txt"


@pytest.fixture
def reviews(tmp_path):
    (tmp_path / "reviews.csv").write_text(
        "text,label\n" + "".join(f"{t},{c}\n" for t, c in REVIEWS)
    )
    return tmp_path / "reviews.csv"


@pytest.fixture
def llama(tmp_path):
    return save(build("LlamaForCausalLM"), tmp_path / "llama")


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_causal_loss_is_per_token_without_padding(tmp_path, story, architecture, batch_size):
    model = build(architecture)
    objective = hub_objective(save(model, tmp_path), story, window="7", batch_size=batch_size)
    assert objective.examples == 4
    assert causal_loss(model, 7) == loss_of(objective)


def test_a_start_token_opens_every_window_and_is_no_target(story):
    story.write_text("a b c d")
    examples = causal_examples(Prose(story, 9), word_tokenizer("[cls] $A [sep]"), window=3)
    assert examples["input_ids"].tolist() == [[2, 5, 6], [2, 7, 0]]
    assert examples["labels"].tolist() == [[-100, 6, 7], [-100, 8, -100]]


@pytest.mark.parametrize("rows", [40, 400, 4000])  # Tokenised whole, read whole, and neither.
@pytest.mark.parametrize(("name", "row"), [("a.txt", "{}\n"), ("a.jsonl", '{{"text": "{}"}}\n')])
def test_windows_come_from_all_over_a_sorted_file(tmp_path, rows, name, row):
    (tmp_path / name).write_text("".join(row.format(f"{w} " * 20) * rows for w in "ab"))
    labels = causal_examples(Prose(tmp_path / name, 158), word_tokenizer(), 4)["labels"]
    first, second = (int((labels == token).sum()) for token in numbers("a b"))
    assert first + second == 158
    assert 50 < first < 108


def test_masked_loss_is_over_the_hidden_tokens(tmp_path, story):
    model, template = build("BertForMaskedLM"), "[cls] $A [sep]"
    objective = hub_objective(save(model, tmp_path, template), story, window=22, batch_size=1)
    examples = masked_examples(Prose(story, 99), word_tokenizer(template), 22)
    hidden = examples["input_ids"] == WORDS.index("[mask]")
    assert hidden.sum(1).tolist() == [3, 1]
    assert torch.equal(hidden, examples["labels"] >= 0)
    restored = torch.where(hidden, examples["labels"], examples["input_ids"])
    assert restored[restored >= len(SPECIAL)].tolist() == numbers(TEXT)
    assert model(**examples).loss.item() == loss_of(objective)


def test_an_encoder_classifies_rows(tmp_path, reviews):
    model = build("BertForSequenceClassification", num_labels=3)
    folder = save(model, tmp_path, "[cls] $A [sep]")
    assert classifier_loss(model, [2], [3]) == loss_of(hub_objective(folder, reviews, batch_size=2))
    assert hub_objective(folder, reviews, rows=3).examples == 3
    with pytest.raises(bs.BasinscopeError, match="has 3 classes"):
        hub_objective(folder, reviews, labels="bad,good")


def test_a_decoder_without_a_padding_token_classifies_rows(tmp_path, reviews):
    model = build("GPT2ForSequenceClassification", num_labels=3, pad_token_id=None)
    assert classifier_loss(model) == loss_of(hub_objective(save(model, tmp_path), reviews))


def test_the_logits_alive_do_not_grow_with_the_text(llama, story, monkeypatch):
    alive, peaks = weakref.WeakSet(), []
    forward = transformers.LlamaForCausalLM.forward

    def watched(self, **inputs):
        output = forward(self, **inputs)
        alive.add(output.logits.untyped_storage())
        peaks.append(sum(storage.nbytes() for storage in alive))
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", watched)
    other = build("LlamaForCausalLM", seed=1)

    def peak(tokens):
        peaks.clear()
        objective = hub_objective(llama, story, tokens=tokens, window=2, batch_size=1)
        bs.line(objective, None, other, points=3)
        bs.functional_distance(objective, None, other)
        return max(peaks)

    story.write_text(f"{TEXT} " * 3)
    all_logits = 64 * len(WORDS) * 4
    assert 0 < peak(16) == peak(64) < all_logits / 2


def test_lora_varies_only_the_adapter(tmp_path, llama, story):
    tuned = with_lora(llama, transformers.LlamaForCausalLM.from_pretrained, "CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "adapter")
    objective = hub_objective(tmp_path / "adapter", story, window=7)
    assert causal_loss(tuned, 7) == loss_of(objective)
    assert landscape_of(objective).layout.size == 2 * (2 * 8 + 8 * 2)
    assert bool(bs.eigenvalues(objective).converged)
    again = hub_weights(tmp_path / "adapter", like=objective.model)
    assert causal_loss(tuned, 7) == loss_of(objective, again)

    base = hub_objective(llama, story, window=7)
    assert causal_loss(tuned, 7) != loss_of(base)
    assert causal_loss(tuned, 7) == loss_of(
        base, hub_weights(tmp_path / "adapter", like=base.model)
    )


def test_an_adapters_base_stays_in_half_precision_and_runs_in_float32(tmp_path, story):
    base = save(build("LlamaForCausalLM").bfloat16(), tmp_path / "base")
    wide = partial(transformers.LlamaForCausalLM.from_pretrained, dtype=torch.float32)
    tuned = with_lora(base, wide, "CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "adapter")
    objective = hub_objective(tmp_path / "adapter", story, window=7)
    kinds = {(each.requires_grad, each.dtype) for each in objective.model.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}
    again = hub_weights(tmp_path / "adapter", like=objective.model)
    assert causal_loss(tuned, 7) == loss_of(objective) == pytest.approx(loss_of(objective, again))


def test_an_adapter_brings_its_own_classifier_head(tmp_path, llama, reviews):
    def classifier(folder):
        return transformers.LlamaForSequenceClassification.from_pretrained(folder, num_labels=3)

    tuned = with_lora(llama, classifier, "SEQ_CLS")
    tuned.save_pretrained(tmp_path / "adapter")
    assert classifier_loss(tuned) == loss_of(hub_objective(tmp_path / "adapter", reviews))


def test_another_models_weights_in_half_precision(tmp_path, llama, story):
    other = build("LlamaForCausalLM", seed=1).bfloat16()
    objective = hub_objective(llama, story, window=7)
    weights = hub_weights(save(other, tmp_path / "other"), like=objective.model)
    rounded = build("LlamaForCausalLM")
    rounded.load_state_dict(other.state_dict())
    assert causal_loss(rounded, 7) == loss_of(objective, weights)


def test_options_choose_the_text_and_the_weights(llama, story):
    state = torch.get_rng_state()
    objective = hub_objective(llama, story, tokens=8, window=4, trainable="*.mlp.*", held_out=story)
    assert torch.equal(torch.get_rng_state(), state)
    assert (objective.examples, landscape_of(objective).layout.size) == (2, 3 * 8 * 16)
    assert float(objective.evaluate().held_out_loss) == loss_of(objective)


def test_more_text_is_read_when_more_examples_are_asked_for(llama, story):
    story.write_text(f"{TEXT} " * 200)
    assert hub_objective(llama, story).examples == 4096 // 32
    assert hub_objective(llama, story, examples=140).examples == 140


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": 5}, "no option 'token'"),
        ({"tokens": "many"}, "tokens is 'many'"),
        ({"task": "translation"}, "task is 'translation'"),
        ({"task": "classification"}, "score.weight, and they would be random"),
        ({"window": 33}, "reads 32 at most"),
        ({"trainable": "mlp"}, "matches no parameter"),
        ({"held_out": "absent.txt"}, "absent.txt does not exist"),
    ],
)
def test_bad_options(llama, story, options, message):
    with pytest.raises(bs.BasinscopeError, match=message):
        hub_objective(llama, story, **options)


def test_broken_folders(tmp_path, story):
    build("GPT2LMHeadModel").save_pretrained(folder := tmp_path / "bare")
    with pytest.raises(bs.BasinscopeError, match="tokenizer"):
        hub_objective(folder, story)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(bs.BasinscopeError, match="Cannot load"):
        hub_objective(folder, story)
    shutil.rmtree(folder)
    with pytest.raises(bs.BasinscopeError, match="not a folder"):
        hub_objective(folder, story)


def test_a_models_own_code_is_not_run(llama, story):
    (llama / "own.py").write_text("raise SystemExit('This ran.')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (llama / "config.json").write_text(json.dumps(config))
    with pytest.raises(bs.BasinscopeError, match="needs code of its own"):
        hub_objective(llama, story)


def test_a_pickled_object_is_not_loaded(llama, story):
    (llama / "model.safetensors").unlink()
    torch.save(build("LlamaForCausalLM"), llama / "pytorch_model.bin")
    with pytest.raises(bs.BasinscopeError, match="a pickle that would run code"):
        hub_objective(llama, story)
