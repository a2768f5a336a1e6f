"""Writes config_keys.json: for each model_type, the keys of config.json that transformers reads.

They are the fields and synonyms of its config class, the arguments that the class looks for, and
every attribute asked of the config while a tiny model of that type is loaded and run. "files" has
the names that loading looks for in the folder. "generation" has the settings of generate(), which
every config may hold. `config_keys.py NAME...` lists only those types. Run this with
PyTorch, transformers and PEFT.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, modeling_rope_utils
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

FIXTURES = Path(__file__).resolve().parents[3] / "fixtures"
MULTIMODAL = {
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "gemma3": "gemma3_text",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
READERS = {"__post_init__", "convert_rope_params_to_dict", "get_config_dict", "from_dict"}
ARGUMENT = re.compile(r"""(?:kwargs|config_dict)(?:\.get\(|\.pop\(|\[)\s*["'](\w+)["']""")
ROPE_KEY = re.compile(r"""rope_parameters(?:_dict)?(?:\.get\(|\[)\s*["'](\w+)["']""")


def families() -> list[str]:
    return sorted(file.stem for file in FIXTURES.glob("../../engine/model/families/types/*.c"))


def tiny_model(model_type: str) -> Any:
    text_type = MULTIMODAL.get(model_type, model_type)
    folder = FIXTURES / text_type
    options = json.loads((folder / "config.json").read_text())
    del options["model_type"]
    text = AutoConfig.for_model(text_type, **options)
    if model_type not in MULTIMODAL:
        return transformers.AutoModelForCausalLM.from_config(text)
    if model_type.startswith("gemma4"):  # whose other towers are optional
        config = AutoConfig.for_model(model_type, text_config={**text.to_dict(), "pad_token_id": 0})
        return transformers.AutoModelForImageTextToText.from_config(config)
    vision = AutoConfig.for_model(model_type).vision_config.to_dict()
    vision.update(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    vision.update(head_dim=8, image_size=56)
    if "depth" in vision:  # Qwen's
        vision.update(depth=1, num_heads=2, out_hidden_size=16)
    config = AutoConfig.for_model(model_type, text_config=text.to_dict(), vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


@contextlib.contextmanager
def watching(model_type: str, folder: str, keys: set[str], files: set[str]) -> Iterator[None]:
    get_attribute, stat = PreTrainedConfig.__getattribute__, os.stat

    def note_key(config: Any, name: str) -> Any:
        if type(config).model_type == model_type:
            keys.add(name)
        return get_attribute(config, name)

    def note_file(path: Any, *arguments: Any, **options: Any) -> Any:
        if str(path).startswith(folder + "/"):
            files.add(str(path).removeprefix(folder + "/"))
        return stat(path, *arguments, **options)

    with (
        mock.patch.object(PreTrainedConfig, "__getattribute__", note_key),
        mock.patch("os.stat", note_file),
    ):
        yield


def keys_of(model_type: str, files: set[str]) -> set[str]:
    model, asked = tiny_model(model_type), set[str]()
    kind = type(model.config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with watching(model_type, folder, asked, files):
            AutoConfig.from_pretrained(folder)
            loaded = type(model).from_pretrained(
                folder, attn_implementation="eager", experts_implementation="eager"
            )
            loaded(torch.tensor([[3, 4, 5]]))
            loaded.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=2)
            os.remove(f"{folder}/model.safetensors")
            with contextlib.suppress(OSError):  # after it has tried every other name
                type(model).from_pretrained(folder)
    fields = {field.name for field in dataclasses.fields(kind)}
    asked = {key for key in asked if not hasattr(kind, key)}  # not methods or constants
    for base in kind.__mro__:
        for method in READERS & vars(base).keys():
            asked |= set(ARGUMENT.findall(inspect.getsource(getattr(base, method))))
    return {key for key in asked | fields | set(kind.attribute_map) if not key.startswith("_")}


def add(names: list[str]) -> None:
    """Lists only those types anew, which is quicker."""
    listed = json.loads((FIXTURES / "config_keys.json").read_text())
    common = {*listed["generation"], *listed["every model_type"]}
    write({**listed, **{name: keys_of(name, set()) - common for name in names}})


def write(listed: dict[str, Any]) -> None:
    lines = ",\n".join(f' "{name}": {json.dumps(sorted(listed[name]))}' for name in sorted(listed))
    (FIXTURES / "config_keys.json").write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    files = set[str]()
    keys = {name: keys_of(name, files) for name in [*families(), *MULTIMODAL]}
    common = set.intersection(*keys.values())
    generation = common & set(transformers.GenerationConfig().to_dict()) - {"transformers_version"}
    listed = {
        "files": files | {ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME},
        "generation": generation,
        "rope_parameters": set(ROPE_KEY.findall(inspect.getsource(modeling_rope_utils))),
        "every model_type": common - generation,
        **{name: own - common for name, own in keys.items()},
    }
    write(listed)


if __name__ == "__main__":
    add(sys.argv[1:]) if sys.argv[1:] else main()
