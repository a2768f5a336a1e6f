"""Checkpoints and preloaded files that only a whole server can show to work."""

import json
import shutil

import layertap
import numpy as np
import pytest
from harness import FIXTURE, ROOT, STREAM
from numpy.testing import assert_array_equal

IDS = [3, 17, 5, 29]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_model_with_no_head_refuses_only_what_needs_one(tmp_path, family):
    whole = ROOT / "tests/fixtures" / family
    shutil.copy(whole / "model.safetensors", tmp_path)
    config = json.loads((whole / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": False}))
    wanted = [
        ("final_norm_output", None),
        ("token_embeddings", "grad(final_norm_output[-1, 3])"),
        ("norm.weight", "grad(final_norm_output[-1, 3])"),
    ]
    with layertap.serve(whole) as model, layertap.serve(tmp_path) as headless:
        for path, expr in wanted:
            assert_array_equal(headless.capture(IDS, path, expr), model.capture(IDS, path, expr))
        for attempt in [
            lambda: headless.capture(IDS, "logits[-1, 3]"),
            lambda: headless.capture(IDS, "lm_head.output"),
            lambda: headless.capture(IDS, "lm_head.weight"),
            lambda: headless.capture(IDS, STREAM, "unembed(x)"),
            lambda: headless.capture(IDS, STREAM, edits={"logits": "2 * x"}),
            lambda: headless.generate(IDS, 1),
            lambda: headless.score(IDS, [4]),
        ]:
            with pytest.raises(layertap.RequestError, match="no language-model head"):
                attempt()


def test_operands_from_numpy_s_files(tmp_path):
    weights = np.asfortranarray(np.arange(6.0).reshape(2, 3) / 7)
    np.savez_compressed(tmp_path / "sae.npz", **{"W.enc": weights, "ids": np.array([4, -5])})
    np.save(tmp_path / "direction.npy", weights[0])
    with layertap.serve(FIXTURE, operands=tmp_path / "sae.npz") as model:
        assert_array_equal(model.capture(IDS, expr="W_enc"), weights.astype(np.float32))
        assert_array_equal(model.capture(IDS, expr="ids"), [4, -5])
    with layertap.serve(FIXTURE, operands=tmp_path / "direction.npy") as model:
        assert_array_equal(model.capture(IDS, expr="direction"), weights[0].astype(np.float32))
