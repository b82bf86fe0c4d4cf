"""Folders that `save_pretrained` wrote give the loss of the model that wrote them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import basinscope as bs
from basinscope.runtime.switches import seeded

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = (torch.arange(24).view(4, 6) * 5) % 11
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 8,  # Square, so that only the values can show a wrong order.
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}


def build(architecture="LlamaForCausalLM", seed=0, **settings):
    kind = getattr(transformers, architecture)
    with seeded(seed):
        return kind(kind.config_class(**SIZES, **settings)).eval()


def lora(**settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **settings)


def trained(model):
    with seeded(1), torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(torch.randn_like(parameter))
    return model.eval()


def assert_loss_of(saved, model, weights, batch=BATCH):
    objective, expected = bs.Objective(model, None, [batch]), saved(**batch).loss.item()
    assert float(objective.evaluate().loss) != pytest.approx(expected, rel=1e-4)
    assert float(objective.evaluate(weights).loss) == pytest.approx(expected, rel=1e-5)


ADAPTERS = {
    "lora": lambda: lora(),
    "dora": lambda: lora(use_dora=True),
    "head": lambda: lora(modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapters_folder_fits_a_peft_model(kind, tmp_path):
    tuned = trained(peft.get_peft_model(build(), ADAPTERS[kind]()))
    tuned.save_pretrained(tmp_path, safe_serialization=kind != "ia3")
    model = peft.get_peft_model(build(), ADAPTERS[kind](), adapter_name="mine")
    assert_loss_of(tuned, model, tmp_path)


def test_an_adapters_state_dict_keeps_its_scale_and_is_plain_data(tmp_path):
    tuned = trained(peft.get_peft_model(build(), lora(lora_alpha=32)))
    tuned.save_pretrained(tmp_path)
    for model in (build(), peft.get_peft_model(build(), lora())):
        assert_loss_of(tuned, model, bs.load_weights(tmp_path))
    torch.save(bs.load_weights(tmp_path), tmp_path / "again.pt")
    assert len(torch.load(tmp_path / "again.pt", weights_only=True)) == 4


def test_experts_that_are_split_on_saving(tmp_path):
    saved, model = (build("MixtralForCausalLM", seed, num_local_experts=3) for seed in (0, 1))
    saved.save_pretrained(tmp_path)
    assert_loss_of(saved, model, tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.0.block_sparse_moe.experts.1.w3.weight"]
    save_file(state, tmp_path / "part.safetensors")
    with pytest.raises(bs.BasinscopeError, match="does not fit"):
        bs.Objective(model, None, [BATCH]).evaluate(tmp_path / "part.safetensors")


def test_layers_that_are_renamed_on_saving(tmp_path):
    saved, model = (build("ViTForImageClassification", s, image_size=16) for s in (0, 1))
    saved.save_pretrained(tmp_path)
    pixels = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    batch = {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    assert_loss_of(saved, model, bs.load_weights(tmp_path), batch)
