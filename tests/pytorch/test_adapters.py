"""PEFT's adapters on a swapped model."""

import peft
import pytest
import torch
import transformers
from tiny_models import FORMAT, TOKENS, assert_close, logits, rounded, swapped, tiny

import tmac_codegen as tmac

pytestmark = pytest.mark.filterwarnings("error:.*stay dense")


def lora(**settings):
    return peft.LoraConfig(**{"r": 8, "target_modules": ["v_proj"], "init_lora_weights": False} | settings)


def adapted(config):
    """As if it had been trained."""
    model = peft.get_peft_model(tiny("llama"), config).eval()
    for parameter in trainable(model).values():
        parameter.data.normal_(0, 0.1)
    return model


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(modules_to_save=["lm_head", "mlp"]),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=64),
    ],
    ids=["lora", "with a head", "prompt encoder"],
)
def test_a_swap_leaves_adapters_dense_and_trainable(config):
    model = adapted(config)
    before = trainable(model)
    assert any("v_proj" in name for name in tmac.swap_linear_layers(model, FORMAT))
    assert before and trainable(model).keys() == before.keys()
    assert all(parameter is before[name] for name, parameter in trainable(model).items())


def test_an_adapter_saved_from_a_swapped_model_loads_on_a_dense_or_a_swapped_one(tmp_path):
    model = adapted(lora())
    tmac.swap_linear_layers(model, FORMAT)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(swapped("llama"), tmp_path)), logits(model))
    assert_close(logits(peft.PeftModel.from_pretrained(rounded(tiny("llama"))[0], tmp_path)), logits(model))


def test_an_adapters_own_head_needs_the_head_to_be_skipped(tmp_path):
    config = lora(modules_to_save=["lm_head"])
    adapted(config).save_pretrained(tmp_path)
    with pytest.raises(tmac.TmacError, match=r"modules_to_save.*`skip`"):
        peft.PeftModel.from_pretrained(swapped("llama"), tmp_path)
    with pytest.raises(tmac.TmacError, match=r"modules_to_save.*`skip`"):  # its head would never train
        peft.get_peft_model(swapped("llama"), config)
    model, expected = tiny("llama"), rounded(tiny("llama"))[0]
    tmac.swap_linear_layers(model, FORMAT, skip="lm_head")
    assert_close(*(logits(peft.PeftModel.from_pretrained(base, tmp_path)) for base in (model, expected)))


def test_a_head_that_is_saved_beside_an_adapter_is_refused_if_it_has_changed(tmp_path):
    model = adapted(lora())
    model.save_pretrained(tmp_path / "same", save_embedding_layers=True)
    tmac.swap_linear_layers(expected := adapted(lora()), FORMAT)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(swapped("llama"), tmp_path / "same")), logits(expected))
    model.get_output_embeddings().weight.data.neg_()
    model.save_pretrained(tmp_path / "changed", save_embedding_layers=True)
    with pytest.raises(tmac.TmacError, match=r"lm_head\.weight is swapped"):
        peft.PeftModel.from_pretrained(swapped("llama"), tmp_path / "changed")


@pytest.mark.parametrize("with_adapter", [True, False])
def test_a_reloaded_model_trains_as_the_one_that_was_saved(with_adapter, tmp_path):
    def losses(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora(task_type="CAUSAL_LM")) if with_adapter else model.requires_grad_()
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=3, learning_rate=0.01, logging_steps=1, use_cpu=True, report_to=[]
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}])
        trainer.train()
        return [step["loss"] for step in trainer.state.log_history[:3]]

    model = swapped("llama")
    model.save_pretrained(tmp_path / "saved")
    first, again = losses(model), losses(type(model).from_pretrained(tmp_path / "saved"))
    assert again == pytest.approx(first, rel=1e-3)
    assert again[2] < again[0]
