"""Generates text with SmolLM2-360M at 4 bits, and compares speed and perplexity. It needs the `torch` extra."""

import copy
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tmac_codegen as tmac

MODEL, FORMAT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", "w4g32", 64
QUESTION = "Why is the sky blue?"
TEXT = """A lighthouse is a tower with a bright lamp at the top, built to warn ships away from rocks and to mark the
entrance to a harbour. The earliest were simple fires on hills. Later ones burned oil behind mirrors, and in the
nineteenth century large glass lenses made it possible to gather nearly all of the light into a single beam that could
be seen from far out at sea. Each lighthouse flashes in its own pattern, so that a sailor who counts the seconds between
flashes can tell which one it is and work out where the ship must be. For hundreds of years keepers lived beside the
towers with their families, trimming the wicks, cleaning the glass and winding the clockwork that turned the lens. Today
almost all of them run by themselves on electricity, and most ships find their way by satellite, but the lights are kept
burning in case those systems fail."""


def perplexity(model: torch.nn.Module) -> float:
    tokens = tokenizer(" ".join(TEXT.split()), return_tensors="pt").input_ids
    return model(tokens, labels=tokens).loss.exp().item()


def answer(model: torch.nn.Module, label: str) -> None:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model.generate(**prompt, max_new_tokens=2, do_sample=False)
    start = time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.input_ids.shape[1] :]
    speed = len(tokens) / (time.perf_counter() - start)
    print(f"{label}: {speed:.1f} tokens a second\n  {tokenizer.decode(tokens, skip_special_tokens=True)!r}")


def dequantised(model: torch.nn.Module) -> torch.nn.Module:
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            rounded = tmac.quantize(module.weight.numpy(), FORMAT).dequantize()
            module.weight = torch.nn.Parameter(torch.from_numpy(rounded), requires_grad=False)
    return model


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().requires_grad_(False)
    answer(model, "float32")
    expected = perplexity(dequantised(model))
    tmac.swap_linear_layers(model, FORMAT)
    answer(model, FORMAT)
    found = perplexity(model)
    print(f"perplexity {found:.3f}; with the same weights dequantised, {expected:.3f} ({found / expected - 1:+.2%})")
