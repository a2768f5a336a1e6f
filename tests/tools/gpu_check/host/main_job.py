"""The three requests of ./dev demo, on a model of GPT-2's shape, against transformers in float32.

They are a completion, a logit lens, and an edit from another run. The weights are random, since
the real ones do not fit this folder.
"""

import sys
import tempfile

import torch
import wire
from models import REHEARSAL, Verdicts, as_batch, hooked, random_ids, random_model, relative_error

CONFIG = {"vocab_size": 331, "n_embd": 48, "n_head": 4} if REHEARSAL else {}
NEW, TOLERANCE = 4, 1e-4


def generation_error(model, result, ids, change):
    got = result.rows("logits", model.config.vocab_size)
    if got[len(ids) - 1 :].argmax(-1).tolist() != result.tokens:
        raise RuntimeError("the tokens are not the largest of the run's own logits")
    with hooked(model, change):
        return relative_error(got, model(as_batch(ids + result.tokens[:-1])).logits[0])


def last_rows(model, ids):
    rows = []
    with hooked(model, lambda _, stream: rows.append(stream[0, -1].clone())):
        model(as_batch(ids))
    return torch.stack(rows)


def main():
    model = random_model("gpt2", CONFIG, torch.float32)
    vocab = model.config.vocab_size
    ids, other = random_ids(10, vocab), random_ids(5, vocab)
    lens = ("layers[8:12].layer_output[-1]", "unembed(x)", "lens")
    edit = ("layers.6.layer_output[1:5]", "other.layers.6.layer_output[-1]")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with wire.Server(folder) as server:
            plain = server.trace(wire.run(ids, ["logits"], generate=NEW))[0]
            read = server.trace(wire.run(ids, [lens]))[0]
            edited = server.trace(
                wire.run(other, name="other"), wire.run(ids, ["logits"], [edit], generate=NEW)
            )[1]
    patch = last_rows(model, other)[6]

    def apply_edit(block, stream):
        if block == 6:
            stream[0, 1:5] = patch

    verdicts = Verdicts()
    verdicts.check("a completion", TOLERANCE, generation_error, model, plain, ids, lambda *_: None)
    got = torch.cat([read.rows(f"layers.{block}.layer_output", vocab) for block in range(8, 12)])
    want = model.lm_head(model.transformer.ln_f(last_rows(model, ids)[8:12]))
    verdicts.note("a logit lens", relative_error(got, want), TOLERANCE)
    verdicts.check(
        "an edit from another run", TOLERANCE, generation_error, model, edited, ids, apply_edit
    )
    moved = relative_error(edited.rows("logits", vocab), plain.rows("logits", vocab))
    print(f"The edit moved the logits by {moved:.1e}.")
    return verdicts.failures > 0 or moved < 100 * TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
