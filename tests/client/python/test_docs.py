"""Runs the pages' blocks in order. A `text` block is what the block before it prints."""

import contextlib
import io
import re
import subprocess

import layertap
import numpy as np
import pytest
from harness import ROOT

pytestmark = pytest.mark.gpt2

GPT2 = "openai-community/gpt2"
HUB_UNREACHABLE = 4
MEASURE = re.compile(r"-?\d+\.\d\d(?![\d:])")


@pytest.fixture(scope="module")
def gpt2():
    try:
        model = layertap.serve(GPT2, device="cpu")
    except layertap.ServeError as error:
        if error.status == HUB_UNREACHABLE:
            pytest.skip("the hub cannot be reached, and GPT-2 is not in the cache")
        raise
    with model:
        yield model


@pytest.fixture
def follow(gpt2, tmp_path, monkeypatch):
    """Every block uses the one server, in place of loading the model again."""

    def serve(model):
        assert model == GPT2
        return gpt2

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAYERTAP_ADDRESS", gpt2.address)
    monkeypatch.setattr(layertap, "serve", serve)

    def follow_page(name, library=""):
        """With `library`, runs the blocks that are marked with it in place of ours."""
        page = (ROOT / "docs" / name).read_text(encoding="utf-8")
        names, printed = {}, ""
        for block in re.finditer(r"^```(\w+) ?(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
            kind, marked, text = block.groups()
            if marked != library:
                continue
            if kind == "text":
                assert_same_output(printed, text)
            elif kind == "sh":
                printed = subprocess.check_output(["sh", "-ec", text], text=True, timeout=300)
            else:
                above = "\n" * page.count("\n", 0, block.start(3))
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    exec(compile(above + text, ROOT / "docs" / name, "exec"), names)
                printed = output.getvalue()
        return names

    return follow_page


def assert_same_output(printed, shown):
    """Another processor may round a last digit the other way."""
    assert MEASURE.sub("#", printed) == MEASURE.sub("#", shown)
    numbers = [[float(number) for number in MEASURE.findall(text)] for text in (printed, shown)]
    np.testing.assert_allclose(*numbers, atol=0.011, rtol=0)


def largest(scores, count):
    return {divmod(int(index), 12) for index in np.argsort(-scores.ravel())[:count]}


def test_first_experiment(follow):
    assert follow("first-experiment.md")["gaps"].shape == (4,)


def test_cookbook(follow):
    found = follow("cookbook.md")
    # The heads that Wang et al. (2022) name.
    assert largest(found["grid"], 3) == {(9, 9), (9, 6), (10, 0)}
    assert largest(found["attribution"], 3) == {(9, 9), (9, 6), (10, 0)}
    assert largest(-found["grid"], 2) == {(10, 7), (11, 10)}
    assert largest(found["induction"], 5) >= {(5, 5), (6, 9)}
    assert largest(found["edges"], 4) == {(0, 3), (0, 9), (1, 6), (1, 10)}  # from block 7
    assert len(found["silence"]) == 5


def test_positions_page(follow):
    assert len(follow("positions.md")["prompts"]) == 2


def test_python_page(follow):
    found = follow("python.md")
    assert found["acts"].shape == (2, 12, 768)
    assert found["grid"].shape == (12, 12)


@pytest.mark.parametrize("library", ["", "nnsight", "transformer_lens"])
def test_from_hooks_page(follow, library):
    if library:
        pytest.importorskip(library, reason=f"{library} is not installed")
    with pytest.importorskip("torch").enable_grad() if library else contextlib.nullcontext():
        found = follow("from-hooks.md", library)  # which switches gradients off
    assert np.abs(np.asarray(found["ablated"] - found["logits"])).max() > 0.01
    assert np.abs(np.asarray(found["patched"] - found["logits"])).max() > 0.01
    if library:
        ours = follow("from-hooks.md")
        for name in ("stream", "logits", "ablated", "patched", "new"):
            np.testing.assert_allclose(ours[name], np.asarray(found[name]), rtol=1e-4, atol=2e-3)
