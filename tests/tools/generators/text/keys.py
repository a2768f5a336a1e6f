"""Lists what transformers reads of a tokenizer's folder, from the source of its own classes."""

import ast
import inspect
import textwrap

import transformers
from transformers import tokenization_utils_base as base
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

# The variables that hold a config's keys on their way to a class.
_HOLDERS = {"kwargs", "init_kwargs", "local_kwargs", "tokenizer_config"}
_BUILDERS = ("__init__", "_from_pretrained", "convert_to_native_format")


def _looked_up(node):
    """The holder and the key of `d[k]`, `d.get(k)`, `d.pop(k)` or `k in d`."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.value, node.slice
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        return node.comparators[0], node.left
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "pop"):
        return node.func.value, node.args[0] if node.args else None
    return None, None


def _keys_in(function, holders):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    for holder, key in map(_looked_up, ast.walk(tree)):
        if getattr(holder, "id", None) in holders and isinstance(key, ast.Constant):
            yield key.value


def read_by_transformers(model_types):
    names = {TOKENIZER_MAPPING_NAMES.get(kind) for kind in model_types} - {None}
    classes = [getattr(transformers, name) for name in {*names, "LlamaTokenizer"}]
    keys = set(base.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    for kind in {parent for each in classes for parent in each.__mro__[:-1]}:
        for name in set(_BUILDERS) & set(vars(kind)):
            keys |= set(_keys_in(getattr(kind, name), _HOLDERS))
        if "__init__" in vars(kind):
            parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
            keys |= {each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD}
    for loader in (transformers.AutoTokenizer, base.PreTrainedTokenizerBase):
        keys |= set(_keys_in(loader.from_pretrained, {"tokenizer_config"}))
    files = {name for each in classes for name in each.vocab_files_names.values()}
    source = inspect.getsource(base.PreTrainedTokenizerBase.from_pretrained)
    files |= {
        value
        for name, value in vars(base).items()
        if name.endswith(("_FILE", "_DIR")) and name in source
    }
    files |= {
        name for name in ("tekken.json", "tiktoken.model") if name.replace(".", r"\.") in source
    }
    return {"keys": sorted(keys), "files": sorted(files)}
