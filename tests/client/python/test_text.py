"""Chats and continuations through a live server, against the tokenizer fixtures."""

import copy
import json
import shutil
import subprocess

import layertap
import pytest
from harness import FIXTURE, ROOT, assert_close, log_softmax

TEXT_FIXTURES = ROOT / "tests/engine/text/fixtures"
CHATS = json.loads((TEXT_FIXTURES / "chats.json").read_text())
ASKED = [{"role": "user", "content": "Where?"}]


def serve(folder, files):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return layertap.serve(folder, device="cpu", threads=1)


@pytest.mark.parametrize("layout", CHATS)
def test_chat_text_is_that_of_transformers(tmp_path, layout):
    with serve(tmp_path, CHATS[layout]["files"]) as model:
        assert model.description.special_tokens == CHATS[layout]["special_tokens"]
        for call in CHATS[layout]["calls"]:
            messages = copy.deepcopy(call["messages"])
            assert model.chat_text(messages, **call["options"]) == call["text"], call["options"]
            assert messages == call["messages"]


def test_what_a_template_would_ignore_is_refused(tmp_path):
    refusals = [
        (ASKED, {"add_generation_promt": False}, "never reads 'add_generation_promt'"),
        (ASKED, {"chat_template": "short", "tools": [{}]}, "never reads 'tools'"),
        (ASKED, {"chat_template": "short", "documents": [{}]}, "never reads 'documents'"),
        (ASKED, {"chat_template": "shrot"}, "named 'shrot'.*'short'"),
        (ASKED, {"continue_final_message": True, "add_generation_prompt": True}, "choose one"),
        (ASKED, {"continue_final_message": "thinking"}, "no text in 'thinking'"),
        ([{"role": "system", "content": "x"}], {"continue_final_message": True}, "drops"),
        (ASKED, {"tokenize": True}, "tokenize"),
        ([], {}, "no messages"),
    ]
    with serve(tmp_path, CHATS["a folder"]["files"]) as model:
        for messages, options, words in refusals:
            with pytest.raises(ValueError, match=words):
                model.chat_text(messages, **options)
        with pytest.raises(ValueError, match=r"no 'role'.*column"):
            model.capture([{"text": "One row"}, {"text": "Another"}], "logits")


def test_a_run_that_goes_on_gets_no_eos(tmp_path, expected):
    tokenizer = json.loads((FIXTURE / "tokenizer.json").read_text())
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "eos"}}],
        "special_tokens": {"eos": {"ids": [0]}},
    }
    logprobs = log_softmax(expected["logits"])[-1]
    with serve(tmp_path, {"tokenizer.json": json.dumps(tokenizer)}) as model:
        assert list(model.tokenize(expected.text).ids) == [*expected.ids, 0]
        assert_close(model.score(expected.text, [7]), logprobs[7])
        assert model.generate(expected.text, 1).generated[0].id == logprobs.argmax()
        words = [
            "patch",
            expected.text,
            expected.text.replace("Mary", "John"),
            "--answer",
            "#7",
            "--json",
        ]
        grid = command(model, *words, "--layers", "0")
        assert_close(grid["clean"], expected["logits"][-1, 7])


def command(model, *words):
    done = subprocess.run(["layertap", *words, "-s", model.address], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_continuation_gets_no_space_of_its_own(tmp_path):
    """This tokenizer puts a space before a text. The cut is inside a word."""
    library = json.loads((TEXT_FIXTURES / "unknowns/expected.json").read_text())
    ids = library["ids"][2][:12]
    pieces = [library["pieces"][id_] for id_ in ids]
    cut = next(at for at in range(2, len(ids)) if not pieces[at].startswith(" "))
    prompt, ending = "".join(pieces[:cut]).lstrip(), "".join(pieces[cut:])
    files = {
        "tokenizer.json": (TEXT_FIXTURES / "unknowns/tokenizer.json").read_text(),
    }
    with serve(tmp_path, files) as model:
        assert list(model.tokenize(ending).ids) != ids[cut:]
        assert list(model.tokenize(ending, continuation=True).ids) == ids[cut:]
        assert model.score(prompt, ending) == model.score(ids[:cut], ids[cut:])
        forced = model.generate(prompt, 1, forced=ending, ignore_eos=True)
        assert [token.id for token in forced.generated] == ids[cut:]
        assert model.lens(prompt, target=pieces[cut]).ids[0, 0] == ids[cut]
        quoted = model.capture(prompt, f"logits[-1, {json.dumps(pieces[cut])}]")
        assert quoted == model.capture(prompt, f"logits[-1, {ids[cut]}]")
        by_text, by_id = (
            command(model, "lens", prompt, "--target", target, "--json")["values"]
            for target in (pieces[cut], f"#{ids[cut]}")
        )
        assert by_text == by_id
