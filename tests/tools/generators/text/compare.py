"""Compares our ids and decoded text with the `tokenizers` library's.

    ./dev build text_for_python
    python tests/tools/generators/text/compare.py [--megabytes 2] [--only CHECK] [FOLDER...]

Each FOLDER holds a real tokenizer.json. The corpus is this machine's translated messages, Python's
library, and seeded noise.
"""

import argparse
import gettext
import json
import random
import sys
import tempfile
import unicodedata
from pathlib import Path

import families
from families import FAMILIES, MARK, added, build, part
from ours import Ours
from tokenizers import Tokenizer, pre_tokenizers

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
# The planes that Unicode has put characters in, private use aside.
IN_USE = [c for c in CHARACTERS if ord(c) < 0x34000 or 0xE0000 <= ord(c) < 0xE0200]
MARKS = [c for c in IN_USE if unicodedata.combining(c)]
AWKWARD = [
    *"    \n\n\r\t\0\x1c\x85\xa0\u180e\u2028\u3000'.!/_aeAZ019\u017f\u212a\u0301\u0323\u00e9\u6771",
    *(
        "'s",
        "'LL",
        "\r\n",
        " the",
        "cat",
        "123",
        "\u1112\u1161",
        "\u11a7",
        "\u11ab",
        "<0x41>",
        MARK,
    ),
]


def noise(chance, tokens):
    pools = [AWKWARD] * 12 + [IN_USE, MARKS] + ([tokens] * 2 if tokens else [])
    return "".join(chance.choice(chance.choice(pools)) for _ in range(chance.randrange(24)))


def messages(path):
    try:
        with path.open("rb") as file:
            return "\n".join(gettext.GNUTranslations(file)._catalog.values())
    except (OSError, ValueError, IndexError, LookupError):
        return ""


def corpus(megabytes):
    chance, texts = random.Random(1), []
    sources = [
        (Path("/usr/share/locale").rglob("*.mo"), messages),
        (Path(json.__file__).parents[1].glob("*.py"), lambda path: path.read_text("utf-8")),
    ]
    for found, read in sources:
        paths, left = sorted(found), megabytes * 1e6 / len(sources)
        while paths and left > 0:
            text = read(chance.choice(paths))
            start = chance.randrange(len(text) + 1)
            texts.append(text[start : start + 2000])
            left -= len(texts[-1].encode()) + 1
    return texts


class Pair:
    """The same tokenizer, in the library and in our engine."""

    failures = 0

    def __init__(self, name, source):
        self.name, self.bytes, self.wrong = name, 0, 0
        if isinstance(source, Path):
            self.open(source)
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.json").write_text(json.dumps(source))
            self.open(Path(folder))

    def open(self, folder):
        self.theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.theirs.no_padding()
        self.theirs.no_truncation()
        self.ours = Ours(folder)

    def expect(self, what, given, ours, theirs):
        if ours == theirs:
            return
        self.wrong += 1
        Pair.failures += 1
        if self.wrong <= 3:
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
            near = slice(max(at - 3, 0), at + 6)
            print(f"{self.name}: {what} of {given[:60]!a}: {ours[near]!a}, not {theirs[near]!a}")

    def check_ids(self, ids):
        self.expect("text", ids, self.ours.decode(ids), self.theirs.decode(ids, False))

    def check_texts(self, texts):
        encodings = self.theirs.encode_batch_fast(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            self.bytes += len(text.encode())
            self.expect("ids", text, self.ours.encode(text), encoding.ids)
            self.check_ids(encoding.ids)

    def check_noise(self, count):
        chance = random.Random(2)
        tokens = [token.content for token in self.theirs.get_added_tokens_decoder().values()]
        self.check_texts([noise(chance, tokens) for _ in range(count)])
        size = self.theirs.get_vocab_size()
        for _ in range(count // 4):
            self.check_ids([chance.randrange(chance.choice([300, size + 9])) for _ in range(6)])

    def check_vocabulary(self):
        """Each token reads as it does after another, and is found again by that."""
        anchor = self.theirs.token_to_id("a")
        for token in range(self.theirs.get_vocab_size()):
            piece = self.theirs.decode([anchor, token], False)[1:]
            self.expect("piece", [token], self.ours.piece(token), piece.replace("\0", "\ufffd"))
            if "\ufffd" not in piece and "\0" not in piece:
                self.expect("single", piece, self.ours.piece(self.ours.single(piece)), piece)

    def report(self):
        print(f"{self.name}: {self.bytes / 1e6:.1f} MB, {self.wrong} differences", flush=True)


def check_real(arguments, texts):
    for folder in arguments.folders:
        pair = Pair(folder.name, folder)
        pair.check_texts(texts)
        pair.check_noise(20000)
        pair.check_vocabulary()
        pair.report()


def check_families(_, texts):
    tables = {as_bytes: families.train(texts[::4], 6000, as_bytes) for as_bytes in (True, False)}
    for name, family in FAMILIES.items():
        pair = Pair(name, build(family, *tables[family.get("bytes", False)]))
        pair.check_texts(texts)
        pair.check_noise(20000)
        pair.report()


def in_batches(pattern, characters):
    texts = [pattern.replace("@", character) for character in characters]
    return ["".join(texts[start : start + 8]) for start in range(0, len(texts), 8)]


def check_unicode(*_):
    """Every character, through each class that patterns and flags use, and each normal form."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = {"bytes": True, "pre_tokenizer": families.byte_level(False), "added": []}
    plain["decoder"] = families.byte_level()
    categories = ["L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "P", "S"]
    for pattern in [r"\s", r"\d", "(?i:[a-z])", *(rf"\p{{{name}}}" for name in categories)]:
        family = {**plain, "normalizer": families.replace(pattern, "", "Regex")}
        pair = Pair(pattern, build(family, alphabet, []))
        pair.check_texts(in_batches("@", CHARACTERS if pattern in (r"\s", r"\p{L}") else IN_USE))
        pair.report()
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        pair = Pair(form, build({**plain, "normalizer": part(form)}, alphabet, []))
        pair.check_texts(in_batches("a\u0345@\u0334 \uac00@", IN_USE))
        decomposed = {unicodedata.normalize("NFD", character) for character in IN_USE}
        pair.check_texts(sorted(text for text in decomposed if len(text) > 1))
        pair.report()
    merges = [["a", byte] for byte in alphabet]
    digits = {**FAMILIES["smollm2"], "added": [added("<w>", single_word=True, rstrip=True)]}
    digits["pre_tokenizer"] = part(
        "Sequence", pretokenizers=[part("Digits", individual_digits=True), plain["pre_tokenizer"]]
    )
    pair = Pair("digits and flags", build(digits, alphabet + ["".join(m) for m in merges], merges))
    pair.check_texts(in_batches("a@.<w>@", IN_USE))
    pair.report()


def random_family(chance):
    def some(choices):
        return chance.sample(choices, chance.randrange(4))

    def pattern():
        if chance.random() < 0.4:
            return chance.choice([" ", "a", "'s", MARK]), "String"
        return chance.choice(
            [r"\s+", r"\p{L}", r"\d{1,2}", "a*", r"(?=\p{Lu})", "^.", ".$"]
        ), "Regex"

    behaviors = ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
    splits = [
        families.split(text, chance.choice(behaviors), chance.random() < 0.3, kind)
        for text, kind in (pattern(), pattern())
    ]
    marks = families.metaspace(chance.choice(["first", "always", "never"]), chance.random() < 0.5)
    normalizers = [part("NFC"), part("NFKD"), part("Prepend", prepend=MARK)]
    normalizers += [
        families.replace(" ", MARK),
        families.replace(r"\s+", chance.choice(["", " "]), "Regex"),
    ]
    digits = part("Digits", individual_digits=chance.random() < 0.5)
    words = some([*splits, marks, digits])
    if marks["prepend_scheme"] == "first":  # We refuse it anywhere but first.
        words.sort(key=lambda step: step is not marks)
    decoders = [marks, part("ByteFallback"), part("Fuse"), families.replace(MARK, " ")]
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    options = ("byte_fallback", "fuse_unk", "ignore_merges")
    return {
        "normalizer": part("Sequence", normalizers=some(normalizers)),
        "pre_tokenizer": part("Sequence", pretokenizers=words),
        "decoder": part(
            "Sequence", decoders=some([*decoders, part("Strip", content=" ", start=2, stop=0)])
        ),
        "model": {
            "unk_token": chance.choice([None, "<unk>"]),
            **{option: chance.random() < 0.5 for option in options},
        },
        "added": [
            added(content, **{flag: chance.random() < 0.3 for flag in flags})
            for content in ["<unk>", *some(["cat", "ca", "at!", "\u00e9a", "a e"])]
        ],
    }


def check_combinations(*_):
    """Steps, options and flags in orders that no family has."""
    chance = random.Random(3)
    tables = families.train([noise(chance, []) for _ in range(2000)], 400, False)
    wrong, count = Pair.failures, 400
    for _ in range(count):
        family = random_family(chance)
        Pair(json.dumps(family), build(family, *tables)).check_noise(200)
    print(f"{count} random pipelines: {Pair.failures - wrong} differences")


CHECKS = {
    "real": check_real,
    "families": check_families,
    "unicode": check_unicode,
    "combinations": check_combinations,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--megabytes", type=float, default=2)
    parser.add_argument("--only", choices=CHECKS)
    arguments = parser.parse_args()
    texts = corpus(arguments.megabytes)
    for name, check in CHECKS.items():
        if arguments.only in (None, name):
            check(arguments, texts)
    sys.exit(1 if Pair.failures else 0)


if __name__ == "__main__":
    main()
