"""A checkpoint's tokenizer.json, special tokens and chat template, as GGUF's metadata."""

import re
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from ..models.folders import Folder
from ..runtime import TmacError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has each way of cutting text into words built in, under a name. These are keyed by `_cuts`.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("each digit", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
}
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>")  # a control token, even where its tokenizer doesn't call it special


def add_vocabulary(writer: GGUFWriter, folder: Folder, size: int) -> None:
    """`size` is the embedding's, which may have rows that no token uses."""
    if not folder.has("tokenizer.json"):
        raise TmacError(
            f"{folder.label} has no tokenizer.json. Copy the original model's, "
            "or write one with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    tokenizer = folder.read_json("tokenizer.json")
    settings = folder.read_json("tokenizer_config.json") if folder.has("tokenizer_config.json") else {}
    for name in filter(folder.has, ("chat_template.jinja", "chat_template.json")):
        folder.file(name)  # SpecialVocab looks for them beside the tokenizer, so they must have been downloaded
    try:
        _add_tokens(writer, tokenizer, settings, size)
        special = SpecialVocab(folder.file("tokenizer.json").parent, not _spells_in_bytes(tokenizer), n_vocab=size)
    except TmacError as error:
        raise TmacError(f"{folder.file('tokenizer.json')}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TmacError(f"{folder.label}: its tokenizer's files are damaged ({error!r:.200})") from None
    special.add_special_token.setdefault("bos", False)  # llama.cpp's own default depends on the kind of tokenizer
    special.add_to_gguf(writer, quiet=True)


def _spells_in_bytes(tokenizer: dict[str, Any]) -> bool:
    """Whether it is SentencePiece's kind, which merges characters, and has a token for each byte of any others."""
    return bool(tokenizer["model"].get("byte_fallback"))


def _add_tokens(writer: GGUFWriter, tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> None:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise TmacError(f"it is a {model['type']} tokenizer, and only BPE is converted")
    texts, types = _tokens(tokenizer, settings, size)
    writer.add_token_list(texts)
    writer.add_token_types(types)
    normalizers = _steps(tokenizer.get("normalizer"), "normalizers")
    cutters = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if _spells_in_bytes(tokenizer):
        _require_only(normalizers + cutters, "Prepend", "Replace", "Metaspace")
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(texts, model["merges"]))
        writer.add_add_space_prefix(any(map(_prepends_space, normalizers + cutters)))
    else:
        _require_only(normalizers, "NFC")  # llama.cpp leaves it out, and nearly all text is in that form already
        if (cuts := _cuts(cutters)) not in _PRE_TOKENIZERS:
            known = ", ".join(_PRE_TOKENIZERS.values())
            raise TmacError(f"it cuts text into words by {cuts}, which is none of llama.cpp's {known}")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_PRE_TOKENIZERS[cuts])
        writer.add_add_space_prefix(False)
        # Some pre-tokenizers would otherwise drop the space before punctuation as they decode.
        writer.add_bool("tokenizer.ggml.clean_spaces", bool(settings.get("clean_up_tokenization_spaces")))


def _tokens(tokenizer: dict[str, Any], settings: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    texts, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
    has_bytes = _spells_in_bytes(tokenizer)
    for text, number in tokenizer["model"]["vocab"].items():
        if not 0 <= number < size:
            raise TmacError(f"it has a token numbered {number}, but the model has only {size}")
        texts[number], types[number] = text, TokenType.BYTE if has_bytes and _BYTE.fullmatch(text) else TokenType.NORMAL
    added = {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    added |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    for number, token in added.items():
        if 0 <= number < size:  # a padding token is often added with no row of its own
            is_control = token.get("special") or _MARKER.fullmatch(token["content"])
            texts[number] = token["content"] if is_control else token["content"].replace("▁", " ")
            types[number] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    return texts, types


def _scores(texts: list[str], merges: list[Any]) -> list[float]:
    """llama.cpp makes the merge whose result scores highest, and tokenizer.json the one that is listed first."""
    ranks: dict[str, int] = {}
    for merge in merges:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))
    return [-float(ranks.get(text, len(ranks))) for text in texts]


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        return [each for inner in step[key] for each in _steps(inner, key)]
    return [step] if step else []


def _require_only(steps: list[dict[str, Any]], *kinds: str) -> None:
    for step in steps:
        if step["type"] not in kinds:
            raise TmacError(f"it passes text through {step['type']}, which llama.cpp would not")


def _prepends_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    return bool(step["type"] == "Prepend")


def _cuts(steps: list[dict[str, Any]]) -> tuple[str, ...]:
    """A short description of each step that cuts or changes the text."""
    cuts = []
    for step in steps:
        if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
            cuts += step["pattern"].values()
        elif step["type"] == "Digits" and step["individual_digits"]:
            cuts.append("each digit")
        elif step.get("add_prefix_space"):
            cuts.append(f"{step['type']} with a prefix")
        elif step["type"] != "ByteLevel" or step.get("use_regex", True):
            cuts.append(step["type"])
    return tuple(cuts)
