"""Where messages lie in a rendered chat, and files of chats."""

import gzip
import json

import layertap
import pytest
from layertap import Chat


def turns(body, messages="messages"):
    return f"{{% for m in {messages} %}}<{{{{ m.role }}}}>\n{body}\n<end>{{% endfor %}}"


PLAIN, TRIMMING = turns("{{ m.content }}"), turns("{{ m.content | trim }}")
# Earlier turns lose their reasoning, and the last one's is laid out afresh.
REASONING = turns(
    "{% set parts = m.content.split('</think>') %}"
    "{% if loop.last and parts | length > 1 %}"
    "{{ '<think>\\n' + parts[0].split('<think>')[-1].strip() + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ parts[-1].lstrip('\\n') }}"
)
TOOLS = turns(
    "{% if m.role == 'tool' %}{{ m.content | tojson }}"
    "{% elif m.content %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
)
BLOCKS = turns("{% for block in m.content %}{{ block.text or '<image>' }}{% endfor %}")
THOUGHT = "<think>\nhm\n</think>\n\nYes"
REFUSED = None


def text(words):
    return {"type": "text", "text": words}


def chat_of(contents, template, **options):
    roles = ["user", "assistant"] * len(contents)
    messages = [
        each if isinstance(each, dict) else {"role": role, "content": each}
        for role, each in zip(roles, contents, strict=False)
    ]
    return Chat(messages, chat_template=template, **options)


def bracketed(run):
    """The text with brackets around each content."""
    text, places = run["text"], [m["content"] for m in run["messages"] if "content" in m]
    for place in sorted(places, key=lambda place: -place["start"]):
        start, end = place["start"], place["end"]
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}" if start < end else text
    return text


def test_content_is_told_from_the_templates_own_words(model):
    chat = chat_of(["user", "<end>", "user\ue000"], PLAIN)
    wanted = "<user>\n[user]\n<end><assistant>\n[<end>]\n<end><user>\n[user\ue000]\n<end>"
    assert bracketed(model.chat_run(chat)) == wanted
    assert model.chat_run(chat)["text"] == model.chat_text(chat)


CASES = {
    "spaces kept": (PLAIN, [" a\n", ""], [" a\n", ""]),
    "trimmed": (TRIMMING, ["\n a b\n", " \n", "c"], ["a b", "", "c"]),
    "trimmed in part": (turns("{{ m.content.strip('\\n') }}"), ["\n\n a \n"], [" a "]),
    "reordered": (turns("{{ m.content }}", "messages | reverse"), ["a", "b"], ["a", "b"]),
    "left out": (turns("{{ m.content }}", "messages[1:]"), ["a", "b"], ["", "b"]),
    "reasoning": (REASONING, ["a", THOUGHT, "b", THOUGHT], ["a", "Yes", "b", THOUGHT]),
    "reasoning laid out afresh": (REASONING, ["a", "<think>hm</think>Yes"], ["a", REFUSED]),
    "tool calls": (
        TOOLS,
        [
            "a",
            {"role": "assistant", "content": None, "tool_calls": [{"name": "a"}]},
            {"role": "tool", "content": 'say "a"'},
            {"role": "tool", "content": {"a": 1}},
            {"role": "assistant", "content": "b", "tool_calls": [{"name": "b"}]},
        ],
        ["a", "", 'say \\"a\\"', REFUSED, "b"],
    ),
    "blocks": (
        BLOCKS,
        [
            [text("a"), text("b")],
            [{"type": "image"}, text("c")],
            [text("d"), {"type": "image"}, text("e")],
        ],
        ["ab", "c", REFUSED],
    ),
    "repeated": (turns("{{ m.content }}{{ m.content }}"), ["a"], [REFUSED]),
    "cut": (turns("{{ m.content[:3] }}"), ["abcdef", "a"], [REFUSED, "a"]),
    "dated": ("{{ strftime_now('%f') }}" + TRIMMING, [" a"], ["a"]),
}


@pytest.mark.parametrize("case", CASES)
def test_content_is_found_or_refused(model, case):
    template, contents, wanted = CASES[case]
    run = model.chat_run(chat_of(contents, template))
    places = [message.get("content") for message in run["messages"]]
    assert [place and run["text"][place["start"] : place["end"]] for place in places] == wanted


def test_an_open_message_reaches_the_end(model):
    for template, content, wanted in [(PLAIN, "b ", "b "), (TRIMMING, "b ", "b"), (PLAIN, "", "")]:
        run = model.chat_run(chat_of(["a", content], template, continue_final_message=True))
        end = len(run["text"])
        assert run["messages"][1]["content"] == {"start": end - len(wanted), "end": end}


def test_only_a_role_that_needs_a_lost_message_is_refused(model):
    chat = chat_of(["Q", "<think>a</think>b"], turns("{{ m.content[:3] }}"))
    assert model.decode(model.capture(chat, 'input_ids[role("user")]')) == "Q"
    with pytest.raises(layertap.RequestError, match=r"message 1 .*span\(\)"):
        model.capture(chat, 'input_ids[role("assistant")]')
    with pytest.raises(layertap.RequestError, match="Tool calls"):
        model.capture(chat_of(["Q", ""], PLAIN), 'input_ids[role("assistant")]')


MESSAGES = [{"role": "user", "content": "é\u2028Q"}, {"role": "assistant", "content": "Z"}]
SHARED = [{"from": "human", "value": "é\u2028Q"}, {"from": "gpt", "value": "Z"}]
RECORDS = [{"id": 1, "messages": MESSAGES}, {"conversations": SHARED}, {"conversations": MESSAGES}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
FILES = {
    "lines": LINES.encode(),
    "from Windows": ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "UTF-16": LINES.encode("utf-16"),
    "gzipped": gzip.compress(LINES.encode()),
    "one list": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.parametrize("form", FILES)
def test_a_file_of_chats_is_run(model, tmp_path, form):
    (tmp_path / "chats").write_bytes(FILES[form])
    assert [chat.messages for chat in layertap.read_chats(tmp_path / "chats")] == [MESSAGES] * 3
    chats = layertap.read_chats(
        tmp_path / "chats", chat_template=turns("{{ m.content }}").replace("{{ m.role }}", "")
    )
    results = model.each(chats, {"ids": 'input_ids[role("assistant")]'})
    assert [model.decode(result["ids"]) for result in results] == ["Z"] * 3


def test_a_record_keeps_its_system_and_tools(tmp_path):
    record = {"system": "Be brief", "tools": '[{"name": "f"}]', "conversations": SHARED}
    (tmp_path / "chats").write_text(json.dumps(record))
    (chat,) = layertap.read_chats(tmp_path / "chats")
    assert chat.messages == [{"role": "system", "content": "Be brief"}, *MESSAGES]
    assert chat.options == {"tools": [{"name": "f"}]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n", "no chats"),
        (LINES.encode() + b'{"messages": [', "line 4 is not JSON"),
        (LINES.encode() + b'{"text": "a"}', "line 4: .*'messages'"),
        (b'{"messages": [{"role": "user", "content": null}]}', "message 0 has no 'content'"),
        (b'{"messages": []}', "one message or more"),
        (b'[{"conversations": [{"from": "bot", "value": ""}]}]', "record 1: .*'bot'"),
        (b'{"messages": "\xe9"}', "not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "ended before"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, data, words):
    (tmp_path / "chats").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        list(layertap.read_chats(tmp_path / "chats"))
