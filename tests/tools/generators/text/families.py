"""Small tokenizers with each family's pipeline, as the contents of a tokenizer.json."""

import json
from collections import Counter

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

MARK = "\u2581"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
LLAMA3_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)


def part(kind, **fields):
    return {"type": kind, **fields}


def byte_level(use_regex=True, prefix=False):
    return part("ByteLevel", add_prefix_space=prefix, trim_offsets=True, use_regex=use_regex)


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return part("Split", pattern={kind: pattern}, behavior=behavior, invert=invert)


def replace(pattern, content, kind="String"):
    return part("Replace", pattern={kind: pattern}, content=content)


def metaspace(scheme, splits):
    return part("Metaspace", replacement=MARK, prepend_scheme=scheme, split=splits)


def added(content, special=True, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": content, "special": special, **plain, **flags}


def sentencepiece_decoder(*more):
    return part(
        "Sequence", decoders=[replace(MARK, " "), part("ByteFallback"), part("Fuse"), *more]
    )


def _words(*steps):
    return part("Sequence", pretokenizers=list(steps))


_END = [added("<|endoftext|>")]
_LLAMA_TOKENS = [added("<unk>"), added("<s>"), added("</s>")]
_BYTES = {"bytes": True, "decoder": byte_level(), "added": _END}
_FALLBACK = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
_LLAMA2 = {
    "model": _FALLBACK,
    "added": _LLAMA_TOKENS,
    "template": ["<s>", "$A"],
    "decoder": sentencepiece_decoder(part("Strip", content=" ", start=1, stop=0)),
}
_PREPENDING = part("Sequence", normalizers=[part("Prepend", prepend=MARK), replace(" ", MARK)])

# "bytes" asks for a byte-level vocabulary, and "spaced" for merges spelt "a b".
FAMILIES = {
    "gpt2": {**_BYTES, "pre_tokenizer": byte_level(), "spaced": True},
    # Also StarCoder2 and GPT-BigCode.
    "smollm2": {
        **_BYTES,
        "pre_tokenizer": _words(part("Digits", individual_digits=True), byte_level()),
        "added": [*_END, added("<|im_start|>"), added("<|im_end|>")],
    },
    # Also OLMo and OLMoE.
    "gpt_neox": {
        **_BYTES,
        "normalizer": part("NFC"),
        "pre_tokenizer": byte_level(),
        "added": _END + [added(" " * count, special=False) for count in (8, 4, 3, 2)],
    },
    # Also SmolLM3.
    "llama3": {
        **_BYTES,
        "pre_tokenizer": _words(split(LLAMA3_WORDS), byte_level(use_regex=False)),
        "model": {"ignore_merges": True},
        "added": [added("<|begin_of_text|>"), added("<|eot_id|>")],
        "template": ["<|begin_of_text|>", "$A"],
    },
    # Also OLMo 3.
    "olmo2": {
        **_BYTES,
        "pre_tokenizer": _words(split(LLAMA3_WORDS, "Removed", True), byte_level(use_regex=False)),
    },
    # Also Qwen3.
    "qwen2": {
        **_BYTES,
        "normalizer": part("NFC"),
        "pre_tokenizer": _words(split(QWEN_WORDS), byte_level(use_regex=False)),
        "added": [*_END, added("<|im_start|>"), added("<think>", False, normalized=False)],
    },
    "mistral_tekken": {
        **_BYTES,
        "pre_tokenizer": _words(split(TEKKEN_WORDS), byte_level(use_regex=False)),
        "model": {"ignore_merges": True},
        "added": [*_LLAMA_TOKENS, added("[INST]")],
        "template": ["<s>", "$A"],
    },
    "llama2": {**_LLAMA2, "normalizer": _PREPENDING, "spaced": True},
    "llama2_normalized_tokens": {
        **_LLAMA2,
        "normalizer": _PREPENDING,
        "added": [{**token, "normalized": True} for token in _LLAMA_TOKENS],
    },
    # Also Mixtral.
    "mistral": {
        **_LLAMA2,
        "pre_tokenizer": metaspace("first", False),
        "added": [*_LLAMA_TOKENS, added("[INST]")],
    },
    # Gemma 2, Gemma 3 and VaultGemma.
    "gemma": {
        "normalizer": replace(" ", MARK),
        "pre_tokenizer": split(" ", "MergedWithPrevious", kind="String"),
        "model": _FALLBACK,
        "added": [added("<eos>"), added("<bos>"), added("<unk>")]
        + [added(text, False, normalized=False) for text in ("\n", "\n\n", MARK * 2, "<b>")],
        "template": ["<bos>", "$A"],
        "decoder": sentencepiece_decoder(),
    },
    # The rest are no family's, and reach the options that those leave out.
    "flags": {
        **_BYTES,
        "normalizer": part("NFKC"),
        "pre_tokenizer": _words(part("Digits", individual_digits=False), byte_level(prefix=True)),
        "added": [
            added("<left>", lstrip=True),
            added("<right>", rstrip=True),
            added("<both>", False, lstrip=True, rstrip=True),
            added("cat", False, single_word=True),
            added("\ufb01n", False),
            added("<s>"),
            added("</s>"),
        ],
        "template": ["<s>", "$A", "</s>"],
    },
    "punctuation": {
        **_BYTES,
        "normalizer": part("Lowercase"),
        "pre_tokenizer": _words(
            part("Punctuation", behavior="Contiguous"), byte_level(False, True)
        ),
        "added": [added("<s>"), added("</s>"), added("Cat", False)],
        "roberta": True,
    },
    "unknowns": {
        "normalizer": part("Sequence", normalizers=[part("NFD"), replace(" {2,}", " ", "Regex")]),
        "pre_tokenizer": metaspace("always", True),
        "model": {"unk_token": "<unk>"},
        "added": _LLAMA_TOKENS,
        "decoder": metaspace("always", True),
    },
    "fused_unknowns": {
        "pre_tokenizer": _words(split(r"\p{P}", "MergedWithNext"), split(r"\s", "Contiguous")),
        "model": {"unk_token": "<unk>", "fuse_unk": True},
        "added": _LLAMA_TOKENS,
    },
}


def train(texts, size, as_bytes):
    """A vocabulary and merges that cross word boundaries, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    if as_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        texts = [text.replace(" ", MARK) for text in texts]
        # Rare characters are left to the fallback. The trainer would break ties at random.
        counts = Counter("".join(texts).replace("\0", ""))
        common = [character for character, _ in counts.most_common(size // 4)]
        options = {"initial_alphabet": common, "limit_alphabet": len(common)}
    trainer = trainers.BpeTrainer(
        vocab_size=size, max_token_length=6, show_progress=False, **options
    )
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]


def _template(items, ids):
    single = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if item == "$A"
        else {"SpecialToken": {"id": item, "type_id": 0}}
        for item in items
    ]
    tokens = {
        item: {"id": item, "ids": [ids[item]], "tokens": [item]} for item in items if item != "$A"
    }
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return part("TemplateProcessing", single=single, pair=pair, special_tokens=tokens)


def build(family, tokens, merges):
    options = family.get("model", {})
    if not family.get("bytes"):  # As in SentencePiece, these come first.
        fallback = [f"<0x{byte:02X}>" for byte in range(256) if options.get("byte_fallback")]
        tokens = [token["content"] for token in family["added"]] + fallback + tokens
    if options.get("ignore_merges"):
        tokens = [*tokens, "\u0120zebra"]  # No merge makes it.
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    ids = dict(vocab)
    for token in family["added"]:
        ids.setdefault(token["content"], len(ids))
    processor = _template(family["template"], ids) if "template" in family else None
    if family.get("bytes"):
        processor = (
            part("Sequence", processors=[byte_level(), processor]) if processor else byte_level()
        )
    if family.get("roberta"):
        ends = {"cls": ["<s>", ids["<s>"]], "sep": ["</s>", ids["</s>"]]}
        processor = part("RobertaProcessing", **ends, trim_offsets=True, add_prefix_space=True)
    if family.get("spaced"):
        merges = [" ".join(merge) for merge in merges]
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token["content"]], **token} for token in family["added"]],
        **{stage: family.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")},
        "post_processor": processor,
        "model": part("BPE", **options, vocab=vocab, merges=merges),
    }
