"""A fixture's tokenizer with more files beside it, and what AutoTokenizer makes of the folder."""

import json
import shutil
import tempfile
from pathlib import Path

import sentencepiece
from families import added
from transformers import AutoTokenizer

_MODELS = (Path(__file__).parents[3] / "fixtures").glob("*/config.json")
# layertap knows nothing of these types' classes, and follows their files.
_OTHER_CLASSES = {"cohere", "cohere2", "qwen3_5_moe_text", "qwen3_5_text"}
MODEL_TYPES = sorted(
    {json.loads(path.read_text())["model_type"] for path in _MODELS} - _OTHER_CLASSES
)

CONFIG, MAP, MODEL = "tokenizer_config.json", "special_tokens_map.json", "config.json"
END = "<|endoftext|>"
SAMPLE = f"Hi{END} <new>  <tool> <image> there 12 [PAD]<extra><think>"
MARKED = " the tower</s>is<s> in[INST]Paris  <tool>\u6771"
LARGE_VOCAB = 100_001
_FLAGGED = {"__type": "AddedToken", "content": "<new>", "lstrip": True, "normalized": False}
_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def _llama(base, text=MARKED, model_type="llama", **keys):
    config = {"tokenizer_class": "LlamaTokenizerFast", **keys}
    return {"base": base, "text": text, MODEL: {"model_type": model_type}, CONFIG: config}


def _typed(base, model_type, **keys):
    return {"base": base, MODEL: {"model_type": model_type}, CONFIG: keys}


def _mistral_fix(version):
    return {
        "base": "qwen2",
        "text": "camelCaseWord HTTPServer it's  // done!\n/usr",
        "vocab_size": LARGE_VOCAB,
        MODEL: {"model_type": "mistral", "transformers_version": version},
        CONFIG: {"fix_mistral_regex": True},
    }


# Beside its files, a case may give its `base` fixture, its `text`, a `vocab_size` to pad the base
# to, and a `padding` for its tokenizer.json.
CASES = {
    "names and a template": {
        CONFIG: {
            "bos_token": END,
            "eos_token": _FLAGGED,
            "pad_token": "[PAD]",
            "unk_token": None,
            "image_token": "<image>",
            "additional_special_tokens": ["<extra>"],
            "chat_template": "{{ bos_token }} \u00e9",
        }
    },
    "every usual name": {
        "text": "".join(f"<{name}>" for name in sorted(_NAMES)),
        CONFIG: {f"{name}_token": f"<{name}>" for name in reversed(_NAMES)},
    },
    "tokens that only the config has": {
        CONFIG: {
            "added_tokens_decoder": {"1000": added("<tool>"), "999": added("<new>", rstrip=True)},
            "extra_special_tokens": {"image_token": "<image>"},
            "additional_special_tokens": ["<extra>"],
            "eos_token": "<tool>",
        },
        MAP: {"eos_token": "<ignored>"},
    },
    "names as transformers 5 saves them": {
        CONFIG: {
            "model_specific_special_tokens": {"image_token": "<image>"},
            "extra_special_tokens": ["<extra>"],
        }
    },
    "older files": {
        CONFIG: {"eos_token": "<overridden>", "image_token": "<image>"},
        MAP: {"eos_token": END, "image_token": "<loses>", "additional_special_tokens": ["<extra>"]},
        "added_tokens.json": {"<tool>": 1000, "<new>": 999},
    },
    "lists in both files": {
        CONFIG: {"additional_special_tokens": ["<extra>"]},
        MAP: {"additional_special_tokens": ["<new>"], "extra_special_tokens": ["<tool>"]},
    },
    "names and a list in the older file": {
        MAP: {"extra_special_tokens": {"boi": "<image>"}, "additional_special_tokens": ["<new>"]}
    },
    "a special token stays special": {
        CONFIG: {"split_special_tokens": True, "added_tokens_decoder": {"560": added(END, False)}}
    },
    "the token that the file pads with": {"padding": END},
    "a list of templates": {
        CONFIG: {
            "chat_template": [
                {"name": "tool_use", "template": "T"},
                {"name": "default", "template": "D"},
            ]
        }
    },
    "a template in its own file": {
        CONFIG: {"chat_template": [{"name": "rag", "template": "stale"}]},
        "chat_template.jinja": "one\r\ntwo\rthree\n",
        "chat_template.json": {"chat_template": "the processor's"},
    },
    "a folder of templates": {
        CONFIG: {"chat_template": "stale"},
        "additional_chat_templates/tool_use.jinja": "T\r\n",
        "additional_chat_templates/rag.v2.jinja": "R",
        "additional_chat_templates/notes.txt": "none",
    },
    "add_bos_token beside tokenizer.json": {CONFIG: {"add_bos_token": True, "bos_token": END}},
    "no add_bos_token beside tokenizer.json": {
        "base": "llama3",
        CONFIG: {"add_bos_token": False, "bos_token": "<|begin_of_text|>"},
    },
    "keys that nothing reads": {CONFIG: {"best_loss": 1.5, "notes": {"legacy": 3}, "a_token": 7}},
    "split special tokens": {"base": "qwen2", CONFIG: {"split_special_tokens": True}},
    "split tokens that the config adds": {
        CONFIG: {"split_special_tokens": True, "image_token": "<new>"},
        "added_tokens.json": {"<tool>": 1000, "<new>": 999},
    },
    "a named token is special to a class": _typed(
        "qwen2", "qwen2", split_special_tokens=True, eos_token="<think>"
    ),
    "GPT-2 with a prefix": _typed("gpt2", "gpt2", add_prefix_space=True),
    "a prefix before digits": _typed("smollm2", "starcoder2", add_prefix_space=True),
    "GPT-NeoX with a prefix": _typed("gpt_neox", "olmo", add_prefix_space=True),
    "Qwen2 with a prefix": _typed("qwen2", "qwen3", add_prefix_space=True),
    "a class that reads no prefix": _typed("gpt2", "olmo2", add_prefix_space=True),
    "Qwen2 under another name": _typed("qwen2", "qwen2", tokenizer_class="LlamaTokenizerFast"),
    "a class that the model overrules": _typed("gpt2", "olmo3", tokenizer_class="GPT2Tokenizer"),
    "a class beside code of its own": _typed(
        "gpt2", "olmo3", tokenizer_class="GPT2Tokenizer", auto_map={"AutoTokenizer": ["a.B", None]}
    ),
    "a class that config.json names": {
        MODEL: {"model_type": "llama", "tokenizer_class": "GPT2Tokenizer"}
    },
    "an older Llama that is not legacy": _llama("llama2", legacy=False),
    "normalised tokens that are not legacy": _llama("llama2_normalized_tokens", legacy=False),
    "an older Llama with no prefix": _llama("llama2", "the</s>tower", add_prefix_space=False),
    "an older Llama with a prefix": _llama("llama2", add_prefix_space=True),
    "a newer Llama that is legacy": _llama("mistral", legacy=True),
    "a Mistral that is not legacy": _llama("llama2", model_type="mistral", legacy=False),
    "Mistral's pattern mended": _mistral_fix("4.50.0"),
    "Mistral's pattern left": _mistral_fix("5.0.0"),
    "GPT-2's tables": {"base": "tables", MODEL: {"model_type": "gpt2"}},
    "GPT-2's tables with options": {
        "base": "tables",
        CONFIG: {
            "tokenizer_class": "GPT2TokenizerFast",
            "add_bos_token": True,
            "add_prefix_space": True,
        },
    },
    "OPT's tables": _typed(
        "tables",
        "opt",
        bos_token={"__type": "AddedToken", "content": END, "normalized": True},
        add_bos_token=True,
        add_prefix_space=False,
        errors="replace",
        special_tokens_map_file=None,
    ),
    "Phi-3, which is not legacy": _llama("llama2", model_type="phi3", legacy=False),
    "GPT-NeoX's tables": {"base": "tables", MODEL: {"model_type": "gpt_neox"}},
    "Qwen2's tables": {
        "base": "tables",
        CONFIG: {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
    },
    "Llama's model file": _llama("sentencepiece", add_bos_token=True),
    "a legacy model file": _llama("sentencepiece", legacy=True, add_eos_token=True),
    "a model file with no prefix": _llama("sentencepiece", "the tower", add_prefix_space=False),
    "Gemma's model file": {**_typed("sentencepiece", "gemma2", add_bos_token=True), "text": MARKED},
}
_BASES = {"gemma": "gemma", "qwen": "qwen2"}
for _type in MODEL_TYPES:
    _base = next((base for start, base in _BASES.items() if _type.startswith(start)), "gpt2")
    CASES[f"the class of {_type}"] = {"base": _base, "text": "Hi", MODEL: {"model_type": _type}}


def _is_file(name):
    return "." in name


def _change_base(path, case):
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"<{id_}>": id_ for id_ in range(len(vocab), case.get("vocab_size", 0))}
    for index, token in enumerate(tokenizer["added_tokens"]):
        token["id"] = len(vocab) + index
    if "padding" in case:
        tokenizer["padding"] = {
            "strategy": "BatchLongest",
            "direction": "Left",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": case["padding"],
        }
    path.write_text(json.dumps(tokenizer))


def write(folder, base, files):
    """Fills a folder, and gives each file's text."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    texts = {name: c if isinstance(c, str) else json.dumps(c) for name, c in files.items()}
    for name, text in texts.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(text.encode())
    return texts


def _results(base, case, files, text):
    with tempfile.TemporaryDirectory() as folder:
        texts = write(folder, base, files)
        if "vocab_size" in case or "padding" in case:
            _change_base(Path(folder, "tokenizer.json"), case)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    ids, templates = tokenizer.encode(text), tokenizer.chat_template or {}
    return texts, {
        "ids": ids,
        "decoded": tokenizer.decode(ids),
        "named_tokens": tokenizer.special_tokens_map,
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
    }


def _expect(fixtures, case, long_text):
    """`shows` lists the files and keys without which transformers gives something else."""
    base = case.get("base", "gpt2")
    files = {name: content for name, content in case.items() if _is_file(name)}
    text = case.get("text", long_text if base == "tables" else SAMPLE)
    texts, results = _results(fixtures / base, case, files, text)
    config = files.get(CONFIG, {})
    tops = dict.fromkeys(name.split("/")[0] for name in files)
    without = {top: {n: c for n, c in files.items() if n.split("/")[0] != top} for top in tops}
    without |= {
        key: files | {CONFIG: {k: v for k, v in config.items() if k != key}} for key in config
    }
    shows = [path.name for path in sorted((fixtures / base).iterdir())]
    for name, rest in without.items():
        try:
            if _results(fixtures / base, case, rest, text)[1] != results:
                shows.append(name)
        except ValueError:  # It does not load without it.
            shows.append(name)
    changes = {key: case[key] for key in ("vocab_size", "padding") if key in case}
    return {"base": base, **changes, "files": texts, "text": text, **results, "shows": shows}


def _without_a_class(fixtures, text):
    """transformers would drop the space before the text, so SentencePiece itself is asked."""
    model = sentencepiece.SentencePieceProcessor(str(fixtures / "sentencepiece/tokenizer.model"))
    ids = model.encode(text)
    names = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    return {
        "base": "sentencepiece",
        "files": {},
        "text": text,
        "ids": ids,
        "decoded": model.decode(ids),
        "named_tokens": {name: model.id_to_piece(id_) for name, id_ in names.items()},
    }


def cases(fixtures, texts):
    long_text = " ".join([SAMPLE, texts[4], texts[6], texts[9]])
    found = {name: _expect(fixtures, case, long_text) for name, case in CASES.items()}
    found["a model file alone"] = _without_a_class(fixtures, "".join(texts[3:13]))
    return found
