"""layertap's tokenizer, called through the library that `ninja text_for_python` builds."""

import ctypes
import os
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path

BUILD = Path(os.environ.get("LAYERTAP_BUILD", Path(__file__).parents[4] / "build"))
_library = ctypes.CDLL(str(BUILD / "libtext_for_python.so"))
_free = ctypes.CDLL(None).free


class _Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 768))


class _Array(ctypes.Structure):
    """lt_token_ids and lt_text."""

    _fields_ = (("data", c_void_p), ("count", c_size_t))


class _NamedToken(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("id", c_int32))


class _ChatTemplate(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("source", c_char_p))


_library.lt_tokenizer_chat_templates.restype = POINTER(_ChatTemplate)
_library.lt_tokenizer_named_tokens.restype = POINTER(_NamedToken)


def _call(name, *arguments):
    error = _Error()
    if getattr(_library, name)(*arguments, byref(error)):
        raise ValueError(error.message.decode())


def _take(name, item_bytes, *arguments):
    result = _Array()
    _call(name, *arguments, byref(result))
    data = ctypes.string_at(result.data, result.count * item_bytes)
    _free(c_void_p(result.data))
    return data


class Ours:
    def __init__(self, folder):
        self._handle = c_void_p()
        _call("lt_tokenizer_open", os.fsencode(folder), byref(self._handle))
        if not self._handle:
            raise ValueError(f"{folder} has no tokenizer")

    def __del__(self):
        _library.lt_tokenizer_close(self._handle)

    def encode(self, text, special_tokens=False):
        data = text.encode()
        arguments = self._handle, data, c_size_t(len(data)), c_int(special_tokens)
        return memoryview(_take("lt_tokenizer_encode", 4, *arguments)).cast("i").tolist()

    def decode(self, ids):
        array = (c_int32 * len(ids))(*ids)
        return _take("lt_tokenizer_decode", 1, self._handle, array, c_size_t(len(ids))).decode()

    def piece(self, token):
        return _take("lt_tokenizer_piece", 1, self._handle, c_int32(token)).decode()

    def single(self, text):
        data, token = text.encode(), c_int32()
        _call("lt_tokenizer_single", self._handle, data, c_size_t(len(data)), byref(token))
        return token.value

    def chat_templates(self):
        count = c_int()
        found = _library.lt_tokenizer_chat_templates(self._handle, byref(count))
        return {each.name.decode(): each.source.decode() for each in found[: count.value]}

    def named_tokens(self):
        count = c_int()
        tokens = _library.lt_tokenizer_named_tokens(self._handle, byref(count))
        return {token.name.decode(): token.text.decode() for token in tokens[: count.value]}
