"""span(), role(), first() and last(), with PerPrompt. Rows come from the tokenizers library."""

import json
import re
import subprocess

import layertap
import numpy as np
import pytest
import torch
from harness import FIXTURE, STREAM, assert_close
from layertap import Chat, PerPrompt, Run
from tokenizers import Tokenizer

LIBRARY = Tokenizer.from_file(str(FIXTURE / "tokenizer.json"))
PATTERN = "layers.1.self_attn.attention_probabilities"
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}a:{% endif %}"
MESSAGES = [
    {"role": role, "content": content}
    for role, content in [("user", "a:é"), ("assistant", "Mary"), ("user", "Mary")]
]
CHAT, CHAT_TEXT = Chat(MESSAGES, chat_template=TEMPLATE), "u:a:é;a:Mary;u:Mary;a:"


def rows(text, start, length):
    offsets = LIBRARY.encode(text).offsets
    return [at for at, (a, b) in enumerate(offsets) if a < start + length and b > start]


def found(model, prompt, index, **options):
    return model.capture(prompt, f"input_ids[{index}]", "positions", **options).tolist()


def test_a_span_reads_the_rows_of_transformers(model, expected):
    wanted = rows(expected.text, expected.text.rindex("Mary"), 4)
    assert_close(model.capture(expected.text, f'{STREAM}[span("Mary")]'), expected[STREAM][wanted])


@pytest.mark.parametrize("as_ids", [False, True])
def test_occurrences_and_arithmetic(model, as_ids):
    text = "東 aaa 東京 to 東"
    prompt = LIBRARY.encode(text).ids if as_ids else text
    middle = rows(text, 6, 1)
    cases = {
        'span("東")': rows(text, 12, 1),
        'span("東", 0)': rows(text, 0, 1),
        'span("東", 1)': middle,
        'span("東", -2)': middle,
        'span("aa")': rows(text, 3, 2),
        'span("aa", 0)': rows(text, 2, 2),
        'span("京 t")': rows(text, 7, 3),
        'span("東", 1) - 1': [at - 1 for at in middle],
        '2 + first(span("東", 1))': middle[0] + 2,
        '[last(span("東", 1)), first(span("東", 1))]': [middle[-1], middle[0]],
        'first(span("東", 0)) - 3:first(span("東", 1))': list(range(middle[0])),
    }
    for index, wanted in cases.items():
        assert found(model, prompt, index) == wanted, index
    halved = model.capture(prompt, expr='last(span("東", 1)) / 2 + 1')
    assert halved == middle[-1] / 2 + 1


def test_roles_and_generated_rows(model):
    users = [rows(CHAT_TEXT, 2, 3), rows(CHAT_TEXT, 15, 4)]
    assistant, prompt = rows(CHAT_TEXT, 8, 4), len(LIBRARY.encode(CHAT_TEXT))
    assert found(model, CHAT, 'role("user")') == users[0] + users[1]
    assert found(model, CHAT, 'role("user", -1)') == users[1]
    assert found(model, CHAT, 'role("assistant", -1)') == assistant

    def generated(chat, index):
        capture = layertap.Capture(f"input_ids[{index}]", "positions", name="at")
        return model.generate(chat, 3, ignore_eos=True, captures=capture)["at"].tolist()

    assert generated(CHAT, 'role("assistant")') == [*assistant, prompt, prompt + 1]
    assert generated(CHAT, 'role("assistant", -1)') == [prompt, prompt + 1]
    assert generated(CHAT, 'role("assistant", -2)') == assistant
    assert generated(CHAT, 'last(role("assistant"))') == prompt + 1
    begun = Chat(MESSAGES[:2], chat_template=TEMPLATE, continue_final_message=True)
    end = assistant[-1] + 1
    assert generated(begun, 'role("assistant", -1)') == [*assistant, end, end + 1]


def test_what_would_give_wrong_rows_is_refused(model):
    refusals = {
        'logits[span("Berlin")]': 'does not contain "Berlin"',
        'logits[span("Mary", 2)]': "has it 2 times",
        'logits[span("")]': "empty",
        "logits[span(3)]": "takes quoted text",
        'logits[span("Mary", n=1)]': "is written",
        'logits["Mary"]': "span",
        "logits[last([1, 2])]": "is written",
        'logits[first(span("u", 0)) - 1]': "before the first token",
        'logits[span("u", 0) - 1]': "before the first token",
        'logits[span("Mary") + 99]': "outside the tokens axis",
        'logits[0, span("Mary")]': "only a path's own",
        'logits[1:][last(span("Mary")) + 1]': "only a path's own",
        'logits[role("tool")]': 'no message has the role "tool"',
        'logits[role("user", 2)]': "no message 2",
    }
    for expr, words in refusals.items():
        with pytest.raises(layertap.RequestError, match=re.escape(words)):
            model.capture(CHAT, expr=expr)
    with pytest.raises(layertap.RequestError, match="has no messages"):
        model.capture(CHAT_TEXT, 'logits[role("user")]')
    with pytest.raises(layertap.RequestError, match="may stop early"):
        model.generate(CHAT, 4, captures='logits[last(role("assistant"))]')
    with pytest.raises(layertap.RequestError, match="both a list of heads and keys"):
        model.capture(CHAT, "logits", edits={f'{PATTERN}[:, [0, 1, 3], role("user")]': 0})


def test_positions_combine_with_each_other_and_with_a_list(model):
    users, heads = found(model, CHAT, 'role("user")'), [3, 0, 1]
    whole = model.capture(CHAT, PATTERN)
    picked = model.capture(CHAT, f'{PATTERN}[role("user"), {heads}, role("user")]')
    np.testing.assert_array_equal(picked, whole[np.ix_(users, heads, users)])
    edits = {f'{PATTERN}[role("user"), :, role("user", 0)]': 0}
    wanted = np.array(whole)
    wanted[np.ix_(users, range(4), rows(CHAT_TEXT, 2, 3))] = 0
    assert (wanted != whole).any()
    np.testing.assert_array_equal(model.capture(CHAT, PATTERN, edits=edits), wanted)


@pytest.mark.parametrize(
    ("path", "expr"),
    [
        (f"{STREAM}[{{}}]", "x * 3"),
        (f"{STREAM}[{{}}:]", "x * 3"),
        (STREAM, "x * (1 + (positions < {})[:, None])"),
        (STREAM, "x + {}"),
        (f"{PATTERN}[:, :, :{{}}]", "x * 3"),
    ],
)
def test_one_edit_finds_other_rows_in_prompts_that_start_alike(model, path, expr):
    """They are equally long, so only their text keeps their formulas and their rows apart."""
    start = "1 2 3 4 5 6 7 8 9 Q "
    texts = [start + end for end in ("Q Z Z", "Z Q Z", "Z Z Z", "Q Z Z")]
    assert len({len(LIBRARY.encode(text)) for text in texts}) == 1
    index, plain = 'last(span("Q"))', model.capture(texts, "logits")
    for _ in range(2):  # The second time, their prefix is in the cache.
        together = model.capture(texts, "logits", edits={path.format(index): expr.format(index)})
        for text, got, unedited in zip(texts, together, plain, strict=True):
            at = rows(text, text.rindex("Q"), 1)[-1]
            alone = model.capture(text, "logits", edits={path.format(at): expr.format(at)})
            np.testing.assert_array_equal(got, alone)
            assert (got != unedited).any()


def test_equal_prompts_still_share_their_edited_rows(model, expected):
    edits = {f'{STREAM}[span("Mary")]': "x * 3"}
    one, many = (model.trace([expected.text] * n, "logits[-1]", edits=edits) for n in (2, 9))
    assert many.usage.block_rows == one.usage.block_rows


def test_a_source_is_indexed_in_its_own_prompt(model):
    clean, corrupt = "Z Q Z Z Q", "Z Q Z Z Z"
    here, there = rows(corrupt, 2, 1)[-1], rows(clean, 8, 1)[-1]
    edits = {f"{STREAM}[{here}]": f"clean.{STREAM}[{there}]"}
    wanted = model.capture(corrupt, "logits[-1]", edits=edits, sources={"clean": clean})
    assert (wanted != model.capture(corrupt, "logits[-1]")).any()
    edits = {f'{STREAM}[last(span("Q"))]': "clean"}
    got = model.capture(corrupt, "logits[-1]", edits=edits, sources={"clean": clean})
    np.testing.assert_array_equal(got, wanted)

    edits = {f"{STREAM}[last(span(subject))]": "clean"}
    sources = {"clean": Run(clean, operands={"subject": "Z Z Q"})}
    reader = Run(corrupt, operands={"subject": "Z Q"})
    got = model.capture(reader, "logits[-1]", edits=edits, sources=sources)
    np.testing.assert_array_equal(got, wanted)
    with pytest.raises(layertap.RequestError, match=r"in run 1 .*does not contain"):
        model.capture(corrupt, "logits[-1]", edits=edits, sources={"clean": "Z"}, subject="Q")


def test_per_prompt_reaches_every_kind_of_call(model):
    texts, subjects = ["Q Z", "Z Z é", "Z"], ["Q", "é", "Z"]
    wanted = [rows(t, t.rindex(s), 1)[-1] for t, s in zip(texts, subjects, strict=True)]
    captures, own = {"at": "last(span(s))"}, PerPrompt(np.array(subjects))
    assert found(model, texts, "last(span(s))", s=own, batch=2) == wanted
    assert [r["at"] for r in model.each(iter(texts), captures, s=own, batch=1)] == wanted
    assert [r["at"] for r in model.generate(texts, 1, captures=captures, s=own)] == wanted
    assert (
        model.stream(texts[1], 1, captures=captures, s=PerPrompt(["é"])).result()["at"] == wanted[1]
    )
    assert model.dry_run(texts[0], captures, s=PerPrompt(["Q"]))["at"].shape == ()

    pairs, path = (["Q Z", "Z Q"], ["Z Z", "Z Z"]), "layers.{layer}.layer_output[0]"
    by_operand = model.patch(
        *pairs, path, metric="logits[-1, a]", a=PerPrompt(["Q", "Z"]), raw=True
    )
    by_metric = model.patch(*pairs, path, metric=['logits[-1, "Q"]', 'logits[-1, "Z"]'], raw=True)
    np.testing.assert_array_equal(by_operand, by_metric)

    for prompts in (texts[:2], texts * 2, iter(texts[:2]), iter(texts * 2)):
        with pytest.raises(ValueError, match="'s' has 3 values"):
            list(model.each(prompts, captures, s=own))
    with pytest.raises(TypeError, match="a value for each prompt"):
        PerPrompt("Mary")


def test_per_prompt_takes_gradients(model, expected):
    """The loss is linear in v, so its gradient is the rows that transformers computed."""
    v = torch.ones(3, 32, requires_grad=True)
    own, prompts = PerPrompt(v), expected.prefixes[1:4]
    for _ in range(2):
        v.grad = None
        loss = model.loss(prompts, f"sum({STREAM}[-1] * v)", v=own, batch=2)
        loss.backward()
        assert_close(v.grad, expected[STREAM][1:4] / 3)
        assert_close(loss.item(), (v.detach().numpy() * expected[STREAM][1:4]).sum() / 3)
        with torch.no_grad():
            v -= v.grad


def test_a_gradient_at_a_role(model):
    users, metric = found(model, CHAT, 'role("user")'), "grad(logits[{}, 5])"
    got = model.capture(CHAT, f'{STREAM}[role("user")]', metric.format('last(span("Mary"))'))
    assert np.abs(got).min() > 0
    assert_close(got, model.capture(CHAT, STREAM, metric.format(users[-1]))[users])


def command(model, *words):
    return subprocess.run(["layertap", *words, "-s", model.address], capture_output=True, text=True)


def test_the_command_takes_messages_and_text_operands(model, tmp_path):
    def trace(run):
        captures = ['a: first(role("user", -1))', "b: last(span(own))", "c: first(span(common))"]
        request = {"runs": [run], "text_operands": {"common": "é"}, "captures": captures}
        (tmp_path / "request.json").write_text(json.dumps(request))
        return command(model, "trace", "--request", tmp_path / "request.json", "--json")

    run = model.chat_run(CHAT) | {"text_operands": {"own": "a:M"}}
    values = json.loads(trace(run).stdout)["runs"][0]["values"]
    wanted = [rows(CHAT_TEXT, 15, 4)[0], rows(CHAT_TEXT, 6, 3)[-1], rows(CHAT_TEXT, 4, 1)[0]]
    assert [value["data"] for value in sorted(values, key=lambda v: v["name"])] == wanted
    faults = [
        (MESSAGES[0], "chat_run"),
        ({"role": "user"}, "or unavailable"),
        ({"content": {}}, "no role"),
        ({"role": "user", "unavailable": "it is lost"}, "it is lost"),
        ({"role": "user", "content": {"end": len(CHAT_TEXT.encode())}}, "code points"),
    ]
    for message, words in faults:
        assert words in trace(run | {"messages": [message]}).stderr
    offsets = json.loads(command(model, "tokens", "--json", CHAT_TEXT).stdout)["offsets"]
    assert list(map(tuple, offsets)) == LIBRARY.encode(CHAT_TEXT).offsets


@pytest.mark.parametrize("key", ["messages", "conversations", "prompt"])
def test_the_command_says_how_to_render_chats(model, tmp_path, key):
    (tmp_path / "chats.jsonl").write_text(json.dumps({key: MESSAGES}))
    assert "read_chats" in command(model, "tokens", "--prompts", tmp_path / "chats.jsonl").stderr
