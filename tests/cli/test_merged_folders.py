"""What `merge` writes beside the weights of a pretrained model, as its own library reads it."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from tests.cli.test_commands import case, run, summary_of  # noqa: F401  An automatic fixture.
from tests.cli.test_merge_command import (  # noqa: F401  Fixtures.
    HUB,
    always_merge,
    loaded,
    pretrained,
    short,
)
from tests.integrations.test_hub import WORDS, build, peft, transformers, word_tokenizer

pytestmark = pytest.mark.usefixtures("unrendered_figures")

PLAIN = "--no-align --no-repair --out merged"


def fine_tune(folder, *, stops=None, templates=None, added=(), **settings):
    model, tokenizer = build("LlamaForCausalLM", ord(folder[0]), **settings), word_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = templates
    if stops:
        model.config.eos_token_id, model.generation_config.eos_token_id = stops[-1], stops
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_stop_tokens_templates_and_added_tokens_of_the_fine_tunes_add_up():
    rows = {"vocab_size": len(WORDS) + 2}
    pretrained()
    fine_tune("base", templates="old", **rows)
    fine_tune("a", stops=[2, 5], templates={"default": "old", "tools": "T"}, **rows)
    fine_tune("c", stops=[len(WORDS)], templates="new", added=["<end>"], **rows)
    Path("c/preprocessor_config.json").write_text('{"size": 7}')
    Path("book.txt").write_text("a b <end> c")
    summary = summary_of(f"merge hf:base --text book.txt a c {PLAIN}")
    model, tokenizer = loaded("merged"), transformers.AutoTokenizer.from_pretrained("merged")
    tokens = tokenizer("a b <end> c", return_tensors="pt").input_ids
    loss = model(tokens, labels=tokens).loss.item()
    assert loss == pytest.approx(summary["networks"][-1]["loss"], 1e-5)
    end = tokenizer.convert_tokens_to_ids("<end>")
    assert model.generation_config.eos_token_id == [2, 5, end]
    assert model.config.eos_token_id == [5, end]
    assert tokenizer.chat_template == {"default": "new", "tools": "T"}
    assert json.loads(Path("merged/preprocessor_config.json").read_text()) == {"size": 7}


@pytest.mark.parametrize("spec", ["base", "a"])
def test_the_configuration_is_that_of_the_fine_tunes(spec):
    pretrained()
    fine_tune("base", max_position_embeddings=64)
    fine_tune("a", max_position_embeddings=256, attention_dropout=0.25, initializer_range=0.3)
    fine_tune("c", max_position_embeddings=512, attention_dropout=0.25)
    summary_of(f"merge hf:{spec} --text book.txt a c {PLAIN}")
    config = transformers.AutoConfig.from_pretrained("merged")
    assert (config.max_position_embeddings, config.attention_dropout) == (512, 0.25)


def test_a_token_that_all_fine_tunes_renamed_is_theirs_and_two_names_conflict():
    def rename(folder, token):
        fine_tune(folder)
        file = Path(folder, "tokenizer.json")
        file.write_text(file.read_text().replace(f'"{WORDS[-1]}"', f'"{token}"'))

    pretrained()
    rename("a", "<tool>")
    rename("c", "<tool>")
    Path("book.txt").write_text("a b <tool> c")
    summary = summary_of(f"merge hf:base --text book.txt a c {PLAIN}")
    tokens = transformers.AutoTokenizer.from_pretrained("merged")("a b <tool> c").input_ids
    assert tokens[2] == len(WORDS) - 1
    tokens = torch.tensor([tokens])
    expected = loaded("a")(tokens, labels=tokens).loss.item()
    assert summary["networks"][0]["loss"] == pytest.approx(expected, 1e-5)
    Path("book.txt").write_text(" ".join(WORDS[n] for n in torch.randint(5, 12, (200,))))
    summary_of(f"merge {HUB} a c --best --base base --budget 0.1 --out best")
    rename("c", "<call>")
    for spec in ("base", "a"):
        result = run(f"merge hf:{spec} --text book.txt a c --out mean.pt")
        assert result.exit_code == 2 and "another tokenizer" in result.stderr


def test_templates_that_conflict_are_refused_and_nothing_is_written():
    pretrained()
    fine_tune("a", templates="one")
    fine_tune("c", templates="other")
    for spec in ("base", "a"):
        result = run(f"merge hf:{spec} --text book.txt a c {PLAIN}")
        assert result.exit_code == 2 and "a and c differ in the chat template" in result.stderr
    assert not Path("merged").exists()


@pytest.mark.parametrize("spec", ["base", "a"])
def test_adapters_bring_their_tokenizer_and_the_folder_has_the_loss_reported(spec):
    pretrained()
    tokenizer = word_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "h", "chat"
    for name in "ac":
        lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        peft.get_peft_model(loaded("base"), lora).save_pretrained(name)
    tokenizer.save_pretrained("c")
    Path("book.txt").write_text("a b c d e")
    summary = summary_of(f"merge hf:{spec} --text book.txt --arg window=8 a c {PLAIN}")
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("h", "chat")
    stops = transformers.GenerationConfig.from_pretrained("merged").eos_token_id
    assert stops == [2, WORDS.index("h")]
    tokens = tokenizer("a b c d e", return_tensors="pt").input_ids
    loss = loaded("merged")(tokens, labels=tokens).loss.item()
    assert loss == pytest.approx(summary["networks"][-1]["loss"], 1e-5)


def test_classes_get_the_names_that_the_fine_tunes_gave_them():
    Path("rows.csv").write_text("text,label\n" + "a b,0\nc,1\n" * 4)
    names = {0: "bad", 1: "good"}
    for seed, (folder, labels) in enumerate({"base": None, "a": names, "c": names}.items()):
        build("BertForSequenceClassification", seed, id2label=labels).save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
    summary_of(f"merge hf:base --text rows.csv a c {PLAIN}")
    config = transformers.AutoConfig.from_pretrained("merged")
    assert (config.id2label, config.label2id) == (names, {"bad": 0, "good": 1})


def test_exported_ties_keeps_our_entries_when_a_fixed_count_is_kept(always_merge, monkeypatch):  # noqa: F811
    """Differences of bfloat16 numbers tie at the cut, and a tensor of 8 has no fifth."""

    def ties(candidates):
        return next(each for each in candidates if "TIES at density 0.2" in each.name)

    monkeypatch.setattr("basinscope.basins.merging.final_test.best_of", ties)
    pretrained()
    states = {}
    for name in ("base", "a", "c"):
        model = build("LlamaForCausalLM")
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        model.bfloat16().save_pretrained(name)
        states[name] = model.float().state_dict()
    summary_of(f"merge {HUB} a c --best --base base --out best")
    recipe = yaml.safe_load(Path("best/mergekit.yml").read_text())
    for name, ours in loaded("best").state_dict().items():
        base, kept = states["base"][name].flatten(), []
        for member in recipe["models"]:
            filters = member["parameters"]["density"]
            density = next(each["value"] for each in filters if each["filter"] in name)
            vector = states[Path(member["model"]).name][name].flatten() - base
            top = vector.abs().topk(int(density * len(vector))).indices
            kept.append(torch.zeros_like(vector).index_copy(0, top, vector[top]))
        vectors = torch.stack(kept)
        agrees = vectors.sign() == torch.where(vectors.sum(0) >= 0, 1, -1)
        step = (vectors * agrees).sum(0) / agrees.sum(0).clamp(min=1)
        expected = base + recipe["parameters"]["lambda"] * step
        torch.testing.assert_close(ours.flatten().float(), expected, rtol=2**-8, atol=1e-6)


def test_a_merge_that_mergekit_would_get_wrong_is_not_exported(always_merge):  # noqa: F811
    pretrained()
    for name in ("base", "a", "c"):
        fine_tune(name, attention_bias=True)
    result = run(f"merge {HUB} a c --best --out best")
    assert "No mergekit.yml: mergekit would drop the tensors that attention_bias" in result.stdout
    assert not Path("best/mergekit.yml").exists()
