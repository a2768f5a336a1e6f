import pickle
import subprocess
import sys
from collections import UserDict

import layertap
import numpy as np
import pytest
from harness import STREAM, assert_close
from layertap import Capture, Layout, Run


def test_axes_are_prompt_then_layer(model, expected):
    acts = model.capture(expected.prefixes, "layers.*.layer_output[-1]", batch=3)
    assert_close(acts, expected.blocks("layer_output").transpose(1, 0, 2))
    assert [tokens.ids for tokens in acts.tokens] == expected.prefixes
    assert acts.paths == tuple(f"layers.{layer}.layer_output" for layer in range(4))


def test_a_list_of_one_and_a_wildcard_of_one_keep_their_axes(model, expected):
    assert model.capture([expected.text], "layers[2:3].layer_output[-1]").shape == (1, 1, 32)
    assert model.capture(expected.text, "layers[2].layer_output[1:2]").shape == (1, 32)


def test_a_list_of_blocks_is_a_wildcard(model, expected):
    blocks = expected.blocks("layer_output")
    assert_close(model.capture(expected.text, "layers[[0, 2]].layer_output"), blocks[[0, 2]])
    assert model.capture(expected.text, "layers[[2]].layer_output[-1]", "x").shape == (1, 32)
    with pytest.raises(layertap.RequestError, match="rising order"):
        model.capture(expected.text, "layers[[2, 0]].layer_output")


def test_every_form_of_prompt(model, expected):
    ids = expected.ids
    for prompt in (expected.text, ids, tuple(ids), np.array(ids), model.tokenize(expected.text)):
        assert_close(model.capture(prompt, STREAM), expected[STREAM])
    texts = [expected.text] * 2
    for prompts in (np.array([ids, ids]), iter(texts), np.array(texts), [Run(ids), texts[0]]):
        assert_close(model.capture(prompts, STREAM), np.stack([expected[STREAM]] * 2))
    assert "".join(model.tokenize(ids)) == model.decode(ids) == expected.text


def test_ragged_results_are_a_list(model, expected):
    acts = model.capture(expected.prefixes, STREAM)
    for length, rows in enumerate(acts, 1):
        assert_close(rows, expected[STREAM][:length])
        assert len(rows.tokens) == length


def test_several_results_and_functions(model, expected):
    def project(x, v):
        along = sum(x * v, dim=-1)
        top = topk(x, 3)  # noqa: F821
        return along, top

    found = model.capture([expected.text], f"{STREAM}[-1]", project, v=expected.v)
    row = expected[STREAM][-1]
    assert_close(found.along, [row @ expected.v])
    assert found.top.indices.tolist() == [np.argsort(-row)[:3].tolist()]


def test_text_is_a_path_or_an_expression(model, expected):
    captures = {"gap": "logits[-1, 5] - logits[-1, 7]", "some": "logits[-1, [5, 7]]"}
    result = model.trace(expected.text, captures)[0]
    assert_close(result["some"], expected["logits"][-1, [5, 7]])
    assert_close(result["gap"], expected["logits"][-1, 5] - expected["logits"][-1, 7])


@pytest.mark.parametrize(("dtype", "error"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_narrow_types(model, expected, dtype, error):
    acts = model.capture(expected.text, STREAM, dtype=dtype)
    np.testing.assert_allclose(acts, expected[STREAM], rtol=error, atol=1e-4)
    assert not np.array_equal(acts, model.capture(expected.text, STREAM))


def test_a_value_in_many_pieces(model, expected):
    wide = np.random.default_rng(0).normal(size=(32, 40000))
    assert_close(
        model.capture(expected.text, STREAM, "x @ w", w=wide / 8), expected[STREAM] @ wide / 8
    )


@pytest.mark.parametrize("batch", [1, 3, 100])
def test_reductions_over_any_batches(model, expected, batch):
    each = [expected[STREAM][: len(prefix)] for prefix in expected.prefixes]
    rows = np.concatenate(each)
    wanted = {
        "sum": rows.sum(0),
        "mean": rows.mean(0),
        "mean_over_runs": np.mean([run.mean(0) for run in each], 0),
    }
    for reduce, value in wanted.items():
        assert_close(model.capture(expected.prefixes, STREAM, reduce=reduce, batch=batch), value)

    # The first prompts have no such row, and all the others have equal ones.
    late = model.capture(expected.prefixes, f"{STREAM}[3:4]", reduce="mean", batch=batch)
    assert_close(late, expected[STREAM][3])

    top = model.capture(expected.prefixes, STREAM, reduce="top", k=5, batch=batch)
    places = np.array([(run, row) for run, some in enumerate(each) for row in range(len(some))])
    order = np.argsort(-rows.T, kind="stable")[:, :5]
    assert_close(top.values, np.take_along_axis(rows.T, order, 1))
    assert np.array_equal(np.stack([top.runs, top.positions], -1), places[order])


def test_a_harvest_of_positions_that_do_not_rise(model, expected, tmp_path):
    flags = [f"--capture=rows: {STREAM}[[-1, 0, 0]]", f"--server={model.address}"]
    command = ["layertap", "harvest", "-", f"--out={tmp_path}", *flags]
    subprocess.run(command, input=expected.text, text=True, check=True, capture_output=True)
    (shard,) = layertap.shards(tmp_path)
    assert_close(shard["rows"], expected[STREAM][[-1, 0, 0]])
    assert shard["index.position"].tolist() == [len(expected.ids) - 1, 0, 0]


def test_top_puts_nan_first_across_requests(model):
    runs = [Run([1], operands={"v": v}) for v in (4.0, 9.0, -1.0, 1.0)]
    top = model.capture(runs, "logits[-1, 0]", "sqrt(v) + 0 * x", reduce="top", k=3, batch=1)
    assert top.runs.tolist() == [2, 1, 0]


def test_sources_are_not_reduced_or_edited(model, expected):
    mean = model.capture(
        [[1], [2], [3]],
        f"{STREAM}[-1]",
        edits={f"{STREAM}[-1]": "2 * other"},
        sources={"other": expected.text},
        reduce="sum",
        batch=2,
    )
    assert_close(mean, 6 * expected[STREAM][-1])


def test_each_run_has_its_own_source(model, expected):
    runs = [Run([1], sources={"other": prefix}) for prefix in expected.prefixes]
    acts = model.capture(runs, f"{STREAM}[-1]", edits={f"{STREAM}[-1]": "other"}, batch=4)
    assert_close(acts, expected[STREAM])


def test_named_runs_stay_together(model, expected):
    reader = Run([1], name="reader", edits={f"{STREAM}[-1]": "clean"})
    trace = model.trace([reader, Run(expected.text, name="clean")], f"{STREAM}[-1]")
    assert_close(trace["reader"][f"{STREAM}[-1]"], expected[STREAM][-1])
    assert trace.usage.block_rows > 0
    runs = [reader, *[[2]] * 130, Run(expected.text, name="clean")]  # more than the usual batch
    for first in (model.trace(runs, f"{STREAM}[-1]")[0], next(model.each(runs, f"{STREAM}[-1]"))):
        assert_close(first[f"{STREAM}[-1]"], expected[STREAM][-1])
    with pytest.raises(ValueError, match="batch=1 would part"):
        model.trace(runs, STREAM, batch=1)


def test_names_that_nothing_reads_are_only_labels(model, expected):
    runs = [Run(prefix, name=f"n{len(prefix)}") for prefix in expected.prefixes]
    done = []
    trace = model.trace(runs, f"{STREAM}[-1]", batch=1, progress=lambda n, _: done.append(n))
    assert done == list(range(1, len(runs) + 1))
    for order in (trace.reverse, lambda: trace.pop(0), lambda: None):
        assert_close(trace["n2"][f"{STREAM}[-1]"], expected[STREAM][1])
        order()
    with pytest.raises(KeyError, match="no run is named"):
        trace[runs[-1].name]
    with pytest.raises(ValueError, match="2 runs have the name 'n1'"):
        model.trace([*runs, runs[0]], STREAM, batch=1)


def lines_run(work):
    """How many lines of Python `work` runs on this thread."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_named_runs_and_reductions_take_linear_work(model):
    def look_up(count):
        runs = [
            Run(
                [1],
                name=f"r{n}",
                captures=Capture("input_ids", f"x + {n}", name=f"c{n}", reduce="sum"),
            )
            for n in range(count)
        ]
        trace = model.trace(runs, batch=count)
        assert all(trace[f"r{n}"] is trace[n] for n in range(count))
        assert [trace.reduced[f"c{n}"] for n in range(count)] == list(range(1, count + 1))

    assert lines_run(lambda: look_up(1000)) < 11 * lines_run(lambda: look_up(100))


def test_a_keyword_that_only_a_path_names(model, expected):
    assert_close(model.capture(expected.ids, f"{STREAM}[at]", at=3), expected[STREAM][3])
    zeroed = model.capture(expected.ids, STREAM, edits={f"{STREAM}[at]": 0}, at=[1, 2])
    assert np.flatnonzero(~np.asarray(zeroed).any(-1)).tolist() == [1, 2]


def test_a_keyword_that_an_expression_names_is_an_operand(model, expected):
    assert_close(model.capture(expected.ids, STREAM, "x * runs", runs=2), 2 * expected[STREAM])
    top = model.capture(expected.ids, STREAM, "topk(x, k)", k=2)
    assert_close(top.values, np.sort(expected[STREAM])[:, :-3:-1])


@pytest.mark.parametrize("word", ["layers", "layer_output", "sum", "dim", "values", "word"])
def test_a_word_that_reads_no_operand_makes_no_keyword_one(model, word):
    with pytest.raises(TypeError, match=f"'{word}' is no option"):
        model.capture([1], STREAM, "sum(topk(x, 2).values, dim=0)  # word", **{word: 1})


def test_a_functions_own_variable_is_not_taken_for_a_built_in(model, expected):
    positions = [1, 2]

    def pick(x):
        return x[positions]

    for call in (
        lambda: model.capture(expected.ids, STREAM, pick),
        lambda: model.trace(Run(expected.ids, edits={STREAM: pick})),
        lambda: model.trace([1], sources={"s": Run([1], captures=Capture(STREAM, pick))}),
    ):
        with pytest.raises(ValueError, match="'positions' is a built-in"):
            call()
    picked = model.capture(expected.ids, STREAM, pick, positions=positions)
    assert_close(picked, expected[STREAM][positions])


def test_nor_is_a_global(model, expected, monkeypatch):
    def scale(x):
        return x * layer * prompt  # noqa: F821

    monkeypatch.setitem(globals(), "prompt", expected.text)
    wanted = expected["layers.2.layer_output"] * 2 * len(expected.ids)
    assert_close(model.capture(expected.ids, "layers.2.layer_output", scale), wanted)
    for name in ("prompt", "layer"):
        with monkeypatch.context() as patched, pytest.raises(ValueError, match=f"'{name}' is a"):
            patched.setitem(globals(), name, 3)
            model.capture(expected.ids, STREAM, scale)


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_tokenizers_padded_batch(model, expected, kind):
    ids = expected.ids
    rows = [[*ids[:2], 0, 0], [0, *ids[:3]], ids[:4]]
    masks = [[1, 1, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]]
    batch = UserDict(input_ids=kind(rows), attention_mask=kind(masks))  # as a BatchEncoding is
    singles = [{key: batch[key][row] for key in batch} for row in range(3)]
    for prompts in (batch, singles):
        assert_close(model.capture(prompts, f"{STREAM}[-1]"), expected[STREAM][1:4])
    assert_close(model.capture(singles[1], STREAM), expected[STREAM][:3])
    assert model.tokenize(singles[0]).ids == ids[:2]
    totals = []
    list(model.each(batch, progress=lambda _, total: totals.append(total)))
    assert totals == [3]
    for key, wrong in [
        ("attention_mask", [[1, 1]] * 3),
        ("attention_mask", masks[:2]),
        ("position_ids", rows),
    ]:
        with pytest.raises(ValueError, match=key):
            model.capture({**batch, key: wrong}, STREAM)


@pytest.mark.parametrize("attribute", ["columns", "column_names"])
def test_a_table_is_no_list_of_prompts(model, attribute):
    table = type("Table", (), {attribute: ["text"], "__iter__": lambda _: iter(["text"])})()
    with pytest.raises(TypeError, match="pass one column"):
        model.capture(table, STREAM)


def test_a_dataframe_and_its_column(model):
    pandas = pytest.importorskip("pandas", reason="pandas is not installed")
    table = pandas.DataFrame({"text": ["one two", "three"], "label": [0, 1]}, index=[7, 3])
    with pytest.raises(TypeError, match="pass one column"):
        model.capture(table, STREAM)
    with pytest.raises(TypeError, match="pass one column"):
        model.score([1], table)
    acts = model.capture(table["text"], f"{STREAM}[-1]")
    assert ["".join(tokens) for tokens in acts.tokens] == ["one two", "three"]


def test_operands_saved_other_ways(model, expected):
    matrix = np.arange(64).reshape(32, 2)
    others = [np.asfortranarray(matrix, "f8"), matrix.astype(">f4"), matrix.astype("f2")]
    for other in (*others, matrix.tolist(), layertap.Operand(matrix * 1.0)):
        found = model.capture(expected.text, STREAM, "x @ (w / 64)", w=other)
        assert_close(found, expected[STREAM] @ matrix / 64)


@pytest.mark.parametrize("wrong", [[2**31], [1e39], ["text"], [1j], np.array([2**63], np.uint64)])
def test_operands_that_would_change_are_refused(model, wrong):
    with pytest.raises((TypeError, ValueError), match="operand 'v'"):
        model.capture([1], STREAM, "x + v", v=wrong)


def test_a_text_operand_is_a_token_and_never_a_number(model):
    five = model.tokenize("5").ids
    assert model.capture([*five, 1], "input_ids", "x == v", v="5").tolist() == [1, 0]
    with pytest.raises(layertap.RequestError, match='operand "v" is the text'):
        model.capture([1], STREAM, "x + v", v="5")


def test_labels_survive_pickling_and_not_indexing(model, expected):
    acts = model.capture(expected.text, STREAM)
    assert pickle.loads(pickle.dumps(acts)).tokens.ids == expected.ids
    assert type(acts[1:]) is type(acts + 1) is type(acts.mean(0)) is np.ndarray
    assert isinstance(acts.max(), np.float32)
    assert acts.T.tokens is None


def test_dry_run(model):
    captures = {"all": Capture("layers.*.layer_output", dtype="float16")}
    layouts = model.dry_run(Run([1, 2, 3], generation=layertap.Generation(5)), captures)
    assert layouts == {"all": Layout("float16", (4, 7, 32))}
    assert layouts["all"].nbytes == 4 * 7 * 32 * 2


def test_description(model):
    assert (model.description.layers, model.description.hidden_size) == (4, 32)
    assert [node.path for node in model.find("blocks.1.hook_resid_post")] == [STREAM]


def test_torch_in_and_out(model, expected):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        v = torch.tensor(np.repeat(expected.v, 2), dtype=dtype, requires_grad=True)[::2]
        found = model.capture(torch.tensor(expected.ids), STREAM, "x + v", v=v).torch()
        assert isinstance(found, torch.Tensor)
        assert_close(found.numpy(), expected[STREAM] + expected.v)
    assert model.capture(torch.tensor([[1, 2], [3, 4]]), STREAM).shape == (2, 2, 32)
