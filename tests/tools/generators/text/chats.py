"""Chat templates in each layout of the files, and what apply_chat_template makes of them."""

import tempfile
from pathlib import Path

from configs import CONFIG, MAP, write
from transformers import AutoTokenizer

MODEL = Path(__file__).parents[3] / "fixtures/gpt2"

TURNS = """{{ bos_token }}
{% if tools %}<tools>{{ tools | tojson(indent=1) }}{% endif %}
{% for document in documents or [] %}<{{ document.title }}>{{ document | tojson }}{% endfor %}
{% for message in messages %}
    {% if message.role == 'system' and not keep_system %}{% continue %}{% endif %}
<{{ message.role }}>{{ message.thinking }}
    {%- if message.content is string %}{% generation %}{{ message.content }}{% endgeneration %}
    {%- else %}{% for block in message.content %}{{ block.text }}{% endfor %}{% endif %}
{{ eos_token }}{{ image_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}
"""
TRIMMING = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }} {{ eos_token }}{% endfor %}"
)
FOR_TOOLS = "{{ tools | tojson(false, none, (',', ':'), true) }}" + TURNS

_LISTED = {"default": TURNS, "tool_use": FOR_TOOLS, "short": TRIMMING}
LAYOUTS = {
    "a string": {CONFIG: {"chat_template": TURNS, "image_token": "<image>"}},
    "a list": {
        CONFIG: {"chat_template": [{"name": n, "template": t} for n, t in _LISTED.items()]},
        MAP: {"eos_token": {"content": "</s>"}},
    },
    "a file": {
        CONFIG: {"chat_template": "stale", "eos_token": "</s>", "added_tokens_decoder": {}},
        MAP: {"eos_token": "<stale>"},
        "chat_template.jinja": TURNS.replace("\n", "\r\n"),
    },
    "a folder": {
        CONFIG: {"bos_token": None},
        "chat_template.jinja": TURNS,
        "additional_chat_templates/tool_use.jinja": FOR_TOOLS,
        "additional_chat_templates/short.jinja": TRIMMING,
    },
}

_ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "O\u00f9 <b>?"}]
_BEGUN = [*_ASKED, {"role": "assistant", "content": "It is in ", "thinking": "Hm, "}]
_BLOCKS = [{"type": "text", "text": "One "}, {"type": "text", "text": "two "}, {"type": "image"}]
_TOOLS = [{"type": "function", "function": {"name": "locate", "description": "<\u00e9>"}}]
_OPEN = {"continue_final_message": True}
CALLS = [
    (_ASKED, {}),
    (_BEGUN, {"add_generation_prompt": False}),
    (_ASKED, {"keep_system": True, "eos_token": "!", "tokenize": False}),
    (_ASKED, {"tools": _TOOLS}),
    (_ASKED, {"tools": []}),
    (_ASKED, {"tools": None, "documents": [{"title": "Paris", "text": "A city."}]}),
    (_BEGUN, _OPEN),
    (_BEGUN, {"continue_final_message": "thinking"}),
    (_BEGUN, {**_OPEN, "chat_template": TRIMMING}),
    ([{"role": "assistant", "content": _BLOCKS}], _OPEN),
]
NAMED_CALLS = [
    (_ASKED, {"chat_template": "short"}),
    (_ASKED, {"chat_template": "default", "tools": _TOOLS}),
]


def _expect(files):
    with tempfile.TemporaryDirectory() as folder:
        texts = write(folder, MODEL, files)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    calls = []
    for messages, options in CALLS + NAMED_CALLS * isinstance(tokenizer.chat_template, dict):
        # chat_text opens the assistant's turn unless it is told otherwise.
        usual = {
            "tokenize": False,
            "add_generation_prompt": "continue_final_message" not in options,
        }
        text = tokenizer.apply_chat_template(messages, **usual | options)
        calls.append({"messages": messages, "options": options, "text": text})
    return {"files": texts, "special_tokens": tokenizer.special_tokens_map, "calls": calls}


def cases():
    return {name: _expect(files) for name, files in LAYOUTS.items()}
