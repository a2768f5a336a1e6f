"""Coloured text, read back by an HTML parser."""

from html.parser import HTMLParser

import layertap
import numpy as np
import pytest
import torch
from harness import STREAM


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.tokens, self.text, self._token = set(), set(), [], "", None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(dict(attrs))
        if "title" in dict(attrs):
            self._token = dict(attrs, text="")
            self.tokens.append(self._token)

    def handle_endtag(self, tag):
        self._token = None

    def handle_data(self, data):
        self.text += data
        if self._token:
            self._token["text"] += data

    def values(self):
        return [float(token["title"].rpartition(": ")[2]) for token in self.tokens]


def test_each_token_has_its_value(model, expected):
    picture = layertap.highlight(model.capture(expected.text, f"{STREAM}[:, 3]"))
    page = Page(picture._repr_html_())
    assert "".join(token["text"] for token in page.tokens) == expected.text
    np.testing.assert_allclose(page.values(), expected[STREAM][:, 3], rtol=1e-3, atol=1e-4)
    assert picture.fingerprint == model.description.fingerprint


def test_rows_share_one_scale():
    rows = [torch.tensor([0.0, 1.0], requires_grad=True), [1, -2, np.nan, np.inf]]
    tokens = Page(layertap.highlight(rows, [["a", "b"], [*"cdef"]]).html()).tokens
    zero, one, same, negative, missing, infinite = (token["style"] for token in tokens)
    assert one == same
    assert len({zero, one, negative, missing, infinite}) == 5


def test_top_examples_are_cut_around_their_peaks(model, expected):
    prompts, path = [expected.ids, expected.ids[::-1], expected.ids[:3]], f"{STREAM}[:, 3]"
    top = model.capture(prompts, path, reduce="top", k=4)
    rows = model.capture([prompts[run] for run in top.runs], path)
    picture = layertap.highlight(rows, labels=top.runs, focus=top.positions, context=0)
    np.testing.assert_allclose(Page(picture.html()).values(), top.values, rtol=1e-3)


def test_values_of_some_tokens_need_their_positions():
    with pytest.raises(ValueError, match="2 values for 3 tokens"):
        layertap.highlight([1, 2], ["a", "b", "c"])
    page = Page(layertap.highlight([1, 2], ["a", "b", "c"], positions=[2, 0]).html())
    assert [token["title"] for token in page.tokens] == ["a at 0: 2", "b at 1", "c at 2: 1"]
    with pytest.raises(TypeError, match="give the tokens"):
        layertap.highlight(np.ones(3))
    with pytest.raises(ValueError, match="one number for each token"):
        layertap.highlight(np.ones((1, 2, 3)), ["a", "b"])


def test_text_stays_text(tmp_path):
    markup = "</title></span><script>alert(1)</script>\"' onclick=a &lt; $x$"
    picture = layertap.highlight([1, 2], [markup, "\u202e\x1b\n"], labels=markup, title=markup)
    picture.save(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.tags == {"meta", "title", "div", "span", "br"}
    assert not any(name.startswith("on") for name in page.attributes)
    assert [token["text"] for token in page.tokens] == [markup, "\\u202e\\x1b\\n"]
    assert page.text.count(markup) == 4
    with pytest.raises(ValueError, match=r"\.html"):
        picture.save(tmp_path / "page.svg")
