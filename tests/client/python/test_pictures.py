import copy
import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import ROOT, STREAM, assert_close, log_softmax
from layertap import Grid, Lens, Patterns, Run, Tokens

METRIC = "logits[-1, 5] - logits[-1, 7]"
SVG = "{http://www.w3.org/2000/svg}"
# The command's test_picture.c reads the same cases.
STUDIES = json.loads((ROOT / "tests/client/studies.json").read_text())


@pytest.mark.parametrize("study", STUDIES, ids=range(len(STUDIES)))
def test_the_values_and_colours_that_the_command_gives(model, study):
    asked = study["python"]
    picture = getattr(model, asked["call"])(*asked["prompts"], **asked["options"])
    assert_close(picture, np.reshape(study["values"], study["shape"]))
    cells = ElementTree.fromstring(picture.svg()).findall(f"{SVG}rect[{SVG}title]")
    colours = [part for cell in cells for part in bytes.fromhex(cell.get("fill")[1:])]
    np.testing.assert_allclose(colours, study["colours"], atol=1)


def test_lens(model, expected):
    lens = model.lens(expected.text)
    probabilities = np.exp(log_softmax(expected["logits"]))
    assert_close(lens[-1], probabilities.max(-1))
    assert lens.ids[-1].tolist() == probabilities.argmax(-1).tolist()
    assert lens.predictions[-1] == model.tokenize(lens.ids[-1]).pieces
    assert_close(model.lens(expected.text, target=9)[-1], probabilities[:, 9])
    assert len(ElementTree.fromstring(lens.svg()).findall(f"{SVG}rect/{SVG}title")) == lens.size


def test_attention(model, expected):
    wanted = expected.blocks("self_attn.attention_probabilities").transpose(0, 2, 1, 3)
    assert_close(model.attention(expected.text), wanted)
    assert_close(model.attention(expected.text, -1, [3, 1]), wanted[3:, [3, 1]])


def test_patching_the_stream(model, expected):
    clean, last = expected.ids, len(expected.ids) - 1
    corrupt = [*clean[:2], clean[2] + 1, *clean[3:]]
    grid = model.patch(
        clean, corrupt, "layers.{layer}.layer_input[{position}]", metric=METRIC, batch=7
    )
    assert_close(grid.clean, expected["logits"][-1, 5] - expected["logits"][-1, 7])
    # Entering the first block, the one token that differs is all of the difference.
    assert_close(grid[0], np.arange(last + 1) == 2)
    assert grid.axes == {"layer": [0, 1, 2, 3], "position": list(range(last + 1))}

    path = "layers.{layer}.layer_input[{position}]"
    pairs = model.patch([clean, clean], [corrupt, clean], path, metric=METRIC, raw=True)
    assert_close(pairs, grid.clean + (grid - 1) * (grid.clean - grid.corrupt) / 2)


def test_a_sweep_with_an_expression_of_its_own(model, expected):
    grid = model.patch(
        expected.ids,
        expected.ids,
        "layers.{layer}.layer_output[3:6]",
        metric=METRIC,
        expr="x * 0.5 + v",
        v=expected.v,
        over={"layer": [3, 1]},
        raw=True,
    )
    logits = expected.tensors[expected.index["edits"][STREAM]][-1]
    assert_close(grid, [grid.clean, logits[5] - logits[7]])
    assert grid.top(1)[0][0] == (1,)
    assert "layer 1" in grid.svg()


def test_a_patch_between_equal_runs_is_refused(model, expected):
    noise = {"token_embeddings[2]": "x + v"}
    sweep = {"path": "layers.0.layer_input[{position}]", "metric": METRIC, "v": expected.v}
    for raw in (False, True):
        with pytest.raises(ValueError, match=r"Run\(edits=\)"):
            model.patch(expected.text, expected.ids, edits=noise, raw=raw, **sweep)
    grid = model.patch(expected.ids, Run(expected.ids, edits=noise), **sweep)
    assert_close(grid, np.arange(len(expected.ids)) == 2)


def test_a_patchs_metric_and_edits_read_sources(model, expected):
    clean, corrupt, path = [1, 2], [3, 4], "layers.{layer}.layer_output[-1]"
    gap = "sum(abs(logits[-1] - ref.logits[-1]))"
    grid = model.patch(clean, corrupt, path, metric=gap, raw=True, sources={"ref": clean})
    assert grid[-1] < 1e-3 < grid[0]

    # The edit puts the source's last row in both runs, so patching it into one keeps that.
    options = {"edits": {"layers.3.layer_output[-1]": "ref"}, "sources": {"ref": expected.ids}}
    grid = model.patch(clean, corrupt, path, metric=METRIC, raw=True, **options)
    assert_close(grid, [expected["logits"][-1, 5] - expected["logits"][-1, 7]] * 4)


def test_prompts_of_mixed_lengths_line_up_at_their_ends(model):
    cleans, corrupts = [[1, 2, 3], [4, 5, 6, 7, 8]], [[1, 9, 3], [4, 5, 6, 9, 8]]
    sweep = {"path": "layers.0.layer_input[{position}]", "metric": METRIC}
    grid = model.patch(cleans, corrupts, over={"position": range(-3, 0)}, **sweep)
    assert_close(grid, [0, 1, 0])
    assert grid.top(1)[0][0] == (-2,)
    assert grid.tokens[-2] == model.tokenize([9])[0]
    for outside in ([-4], [-1, 0]):
        with pytest.raises(ValueError, match=r"range\(-3, 0\)"):
            model.patch(cleans, corrupts, over={"position": outside}, **sweep)


def test_a_copy_of_a_picture_keeps_its_labels(model):
    grid = model.patch([1, 2], [3, 4], "layers.{layer}.layer_output[-1]", metric=METRIC)
    for twin in (copy.copy(grid), copy.deepcopy(grid), pickle.loads(pickle.dumps(grid))):
        assert (twin.top(), twin.svg()) == (grid.top(), grid.svg())
        assert not np.shares_memory(twin, grid)
    assert copy.deepcopy(grid).axes is not grid.axes
    with pytest.raises(ValueError, match="no labels"):
        grid.T.top()


@pytest.mark.parametrize(
    ("corrupt", "path", "metric", "words"),
    [
        ([1, 3], "layers.{layer}.layer_input", "logits[0, 5]", "no share to restore"),
        ([3], "layers.0.layer_input[{position}]", METRIC, "must line up"),
        ([3, 4], "layers.0.layer_input[:, {unit}]", METRIC, "ranges over"),
        ([3, 4], "layers.{layer}.layer_input", "logits[-1]", "one number"),
    ],
)
def test_wrong_sweeps(model, corrupt, path, metric, words):
    with pytest.raises(ValueError, match=words):
        model.patch([1, 2], corrupt, path, metric=metric)


def test_token_text_stays_text(tmp_path):
    pieces = ["<b>&", '"</svg>', "\x1b\0\n", "\u202e\uffff", " a "]
    tokens, values = Tokens(range(5), pieces), np.full((5, 5), np.nan)
    pictures = [
        Lens._of(values, tokens=tokens, predictions=[pieces] * 5),
        Patterns._of(values[None, None], tokens=tokens, layers=[0], heads=[0]),
        Grid._of(
            values[0],
            tokens=tokens,
            axes={"position": range(5)},
            path="<i>",
            clean=1,
            corrupt=0,
            raw=False,
        ),
    ]
    for picture in pictures:
        picture.save(tmp_path / "picture.svg")
        for page in (picture._repr_html_(), (tmp_path / "picture.svg").read_text()):
            elements = list(ElementTree.fromstring(page).iter())
            tags = {element.tag.removeprefix(SVG) for element in elements}
            assert tags <= {"div", "svg", "metadata", "rect", "text", "title"}
            labels = {"<b>& 0", '"</svg> 1', r"\x1b\x00\n 2", r"\u202e\uffff 3", "·a· 4"}
            assert labels <= {element.text for element in elements}
        assert picture.T._repr_html_() is None
