"""Tokens' offsets through a live server, against the tokenizers library."""

import json
import random
import shutil

import layertap
import pytest
from harness import FIXTURE, ROOT
from tokenizers import Tokenizer

FIXTURES = ROOT / "tests/engine/text/fixtures"
FAMILIES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
# A request's text cannot hold a NUL.
TEXTS = [text.replace("\0", "") for text in json.loads((FIXTURES / "texts.json").read_text())]


def shuffled_texts(count):
    rng, words = random.Random(0), " ".join(TEXTS).split(" ")
    return ["".join(rng.choices([*words, *" " * 60], k=8)) for _ in range(count)]


def serve(folder, description):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    # GPT-2's own class would add a token.
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return layertap.serve(folder, device="cpu", threads=1)


def untrimmed(description):
    text = json.dumps(description).replace('"trim_offsets": true', '"trim_offsets": false')
    return Tokenizer.from_str(text)


def assert_as_the_library(folder, description):
    library = untrimmed(description)
    with serve(folder, description) as model:
        for text in TEXTS + shuffled_texts(40):
            ours, theirs = (
                model.tokenize(text, special_tokens=False),
                library.encode(text, add_special_tokens=False),
            )
            assert (ours.ids, ours.offsets) == (theirs.ids, theirs.offsets), ascii(text)
        assert model.tokenize(TEXTS[2]).offsets == library.encode(TEXTS[2]).offsets


def fixture(name):
    return json.loads((FIXTURES / name / "tokenizer.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_are_the_librarys(tmp_path, family):
    assert_as_the_library(tmp_path, fixture(family))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_offsets_pass_through_normalisers(tmp_path, form):
    steps = [
        {"type": form},
        {"type": "Lowercase"},
        {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        {"type": "Replace", "pattern": {"String": "the"}, "content": ""},
        {"type": "Replace", "pattern": {"String": "a"}, "content": "\u00e4a"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    assert_as_the_library(tmp_path, fixture("gpt2") | {"normalizer": normalizer})


def test_a_dropped_character_does_not_move_later_tokens(tmp_path):
    """The library's offsets slip here."""
    description = fixture("unknowns")
    description["model"] |= {"unk_token": None, "byte_fallback": False}
    text = "t\U0001f9ff\U0001f9ffz"
    with serve(tmp_path, description) as model:
        tokens = model.tokenize(text, special_tokens=False, continuation=True)
        assert [text[start:end] for start, end in tokens.offsets] == tokens.pieces == ["t", "z"]
        with pytest.raises(layertap.RequestError, match="tokenizer drops"):
            model.capture(text, 'input_ids[span("\U0001f9ff")]')


def test_only_text_has_offsets(model, expected):
    tokens = model.tokenize(expected.text)
    assert tokens[2:4].offsets == tokens.offsets[2:4]
    assert model.tokenize(expected.ids).offsets is None
    assert (tokens + tokens).offsets is None
