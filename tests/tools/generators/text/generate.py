"""Writes fixtures/: small tokenizers, and what the libraries make of our texts.

python tests/tools/generators/text/generate.py

It needs transformers, sentencepiece and protobuf.
"""

import json
import random
import shutil
from pathlib import Path

import chats
import configs
import keys
import sentencepiece
from families import FAMILIES, build, train
from tokenizers import Tokenizer

FIXTURES = Path(__file__).resolve().parents[3] / "engine/text/fixtures"

TEXTS = [
    "",
    " ",
    "The tower is in Paris, and the zebra is not in the tower.",
    " A leading space, and two trailing  ",
    "I'M sure it's John'S, they'RE not; we'll've'd 'tis '\u017ft",
    "runs   of        spaces\t\ttabs \n\n\n  lines\r\n\r\n end \n",
    "1 22 333 4444 1234567 3.14 x2 \u00bd \u2167 \u0663\u0664",
    "def f(x):\n    return x[1:] + {'a': 2}  // done!\n/usr/bin\n",
    "HTTPServer camelCaseWord ALLCAPS \u01c5x",
    "na\u00efve nai\u0308ve q\u0307\u0323 \u212b \ufb01n fin \uff21",
    "\u1112\u1161\u11ab \uac00\u11a7",
    "\u6771\u4eac\u306e\u5854 \u043c\u0438\u0440 \u0939\u093f\u0928\u094d",
    "\U0001f642\U0001f469\u200d\U0001f52c",
    "nul\0 bell\a del\x7f soft\u00ad mark\u2581\u2581s \ufffd \ufeff",
    # Where PCRE2 and utf8proc differ from the library: spaces, and newer letters, digits and marks.
    "a \u180e b  \u180e\u180e \u0085 c \u00a0 d \u001c e \u2028 \u3000\u3000f",
    "a\U0002ebf0a a\U00031350a a\ua7cba 1\U00011f501 a\U00010d40a a\U00011de0a",
    "a\u1df6\u0323 a\u0898\u0323 \u32ff \U00011935\U00011930",
    "in<|endoftext|>side <|im_start|>user\n<think> <|eot_id|><|endoftext| <|<|endoftext|>|>",
    "one<s>two </s> three[INST] four <bos><b>five<eos> <unk>",
    "a  <left>  b  <right>  c \t<both>\u3000 <left><right> <left>",
    "cat cats bobcat cat_ cat. (cat) cat\u0301 \u00e9cat cat",
    "\u0130 \u039f\u03a3 \ua7cb\U00010d51 a$$b\u2014\u00bfc\u166dd\u2e4fe\u1b4ef\u20ac",
]


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def save(path, value):
    """One line for each entry of the top level."""
    if isinstance(value, dict):
        text = "{\n" + ",\n".join(f"{compact(k)}:{compact(v)}" for k, v in value.items()) + "\n}\n"
    else:
        text = "[\n" + ",\n".join(json.dumps(item) for item in value) + "\n]\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def expectations(tokenizer):
    chance = random.Random(0)
    size = tokenizer.get_vocab_size()
    encoded = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]
    jumbled = [[chance.randrange(size + 5) for _ in range(12)] for _ in range(8)]
    anchor = tokenizer.token_to_id("a")
    return {
        "ids": encoded,
        "decoded": [tokenizer.decode(ids, False) for ids in encoded],
        "with_special_tokens": tokenizer.encode(TEXTS[2]).ids,
        "jumbled_ids": jumbled,
        "jumbled_decoded": [tokenizer.decode(ids, False) for ids in jumbled],
        "pieces": [
            tokenizer.decode([anchor, i], False)[1:].replace("\0", "\ufffd") for i in range(size)
        ],
    }


def write_sentencepiece(name, **options):
    (FIXTURES / name).mkdir()
    with open(FIXTURES / name / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS[2:13]),
            model_writer=file,
            minloglevel=2,
            num_threads=1,
            hard_vocab_limit=False,
            **options,
        )


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    save(FIXTURES / "texts.json", TEXTS)
    tables = {True: train(TEXTS[:-1], 560, True), False: train(TEXTS[:-1], 300, False)}
    for name, family in FAMILIES.items():
        path = FIXTURES / name / "tokenizer.json"
        save(path, build(family, *tables[family.get("bytes", False)]))
        save(FIXTURES / name / "expected.json", expectations(Tokenizer.from_file(str(path))))
    tokens, merges = tables[True]
    (FIXTURES / "tables").mkdir()
    vocab = {token: index for index, token in enumerate([*tokens, "<|endoftext|>"])}
    (FIXTURES / "tables/vocab.json").write_text(json.dumps(vocab) + "\n")
    lines = ["#version: 0.2", *(" ".join(merge) for merge in merges), ""]
    (FIXTURES / "tables/merges.txt").write_text("\n".join(lines), encoding="utf-8")
    write_sentencepiece(
        "sentencepiece",
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["[INST]"],
        user_defined_symbols=["<tool>"],
    )
    write_sentencepiece("unigram", vocab_size=120, normalization_rule_name="identity")
    save(FIXTURES / "configs.json", configs.cases(FIXTURES, TEXTS))
    save(FIXTURES / "read_by_transformers.json", keys.read_by_transformers(configs.MODEL_TYPES))
    save(FIXTURES / "chats.json", chats.cases())


if __name__ == "__main__":
    main()
