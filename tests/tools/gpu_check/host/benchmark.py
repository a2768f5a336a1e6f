"""Times one group of workloads with random bfloat16 weights, beside the ceilings and the peers.

Outputs are checked against transformers first. Only a wrong output or a slow path fails the stage:
each ratio is printed beside its goal, which was set for an H100.
"""

import gc
import sys

import peers
import torch
import transformers
import wire
import workloads as w
from models import Verdicts, as_batch, random_ids, row_errors
from shapes import DENSE, MIXTURE

# Of a result's length. Both sides round to bfloat16 in every block, each in its own places.
TOLERANCE, STUDY_TOLERANCE = 0.15, 0.3
ONE, MANY = "decode 1 run", f"decode {w.RUNS} runs"
PREFILL = f"prefill {w.PROMPT}"


def free_card():
    gc.collect()
    torch.cuda.empty_cache()


def print_ratio(name, ratio, goal, note=""):
    verdict = "met" if ratio >= goal else "short"
    print(f"{name:64}{ratio:6.2f} of {goal:4.2f}  {verdict:6}{note}")


def print_beside(peer, theirs, ours):
    for name, seconds in theirs.items():
        print(f"{name}: {seconds / ours[name]:.2f} times as fast as {peer}")


def expected_logits(model):
    ids = random_ids(w.PROMPT // 8, model.config.vocab_size)
    with torch.no_grad():
        return ids, model(as_batch(ids), logits_to_keep=5).logits[0].float().cpu()


def logits_of(server, shape, ids):
    return server.trace(wire.run(ids, ["logits[-5:]"]))[0].rows("logits", shape.vocab)


def typical_error(got, want):
    """The middle row's, since a mixture rightly sends a few near-ties to other experts."""
    return float(row_errors(got, want).median())


def time_transformers(shape, decodings, prefills):
    """Also writes the checkpoint, and gives a prompt with its expected logits."""
    model = shape.model()
    shape.checkpoint(model)
    times = {name: peers.transformers_prefill(model, n) for name, n in prefills.items()}
    for name, contexts in decodings.items():
        if len(set(contexts)) == 1:  # It would pad every run to the longest.
            times[name] = peers.transformers_step(model, len(contexts), contexts[0])
    return times, *expected_logits(model)


def time_taps(server, shape, contexts):
    untapped, *tapped = w.step_seconds(*(w.decoding(server, shape, contexts, t) for t in w.TAPS))
    sent = 4 * len(contexts) * shape.blocks * shape.hidden
    for name, seconds in zip(list(w.TAPS)[1:], tapped, strict=True):
        note = f"{sent / seconds / 1e9:.2f} GB/s sent" if name == "capturing every block" else ""
        print_ratio(f"{MANY}, {name}: to untapped", untapped / seconds, 0.95, note)


def serving(shape, decodings, prefills, goals, verdicts, with_taps=False):
    """Decoding against the memory's bandwidth, and prefill against cuBLAS's peak."""
    bandwidth, peak = peers.ceilings()
    print(f"PyTorch copies {bandwidth / 1e9:.0f} GB/s, and multiplies at {peak / 1e12:.1f} TFLOP/s")
    theirs, ids, want = time_transformers(shape, decodings, prefills)
    free_card()
    ours = {}
    with wire.Server(shape.checkpoint()) as server:
        verdicts.note("logits", typical_error(logits_of(server, shape, ids), want), TOLERANCE)
        for name, goal in zip([*decodings, *prefills], goals, strict=True):
            if contexts := decodings.get(name):
                [ours[name]] = w.step_seconds(w.decoding(server, shape, contexts))
                experts = w.experts_read(server, shape, len(contexts)) if shape.experts else 1
                read = shape.decoding_bytes([n + w.STEPS // 2 for n in contexts], experts)
                ceiling, least = "the bandwidth", read / bandwidth
            else:
                [ours[name]] = w.best_seconds(w.prefilling(server, shape, prefills[name]))
                ceiling, least = "cuBLAS's peak", shape.prefill_operations(prefills[name]) / peak
            note = f"{1e3 * ours[name]:.2f} ms"
            print_ratio(f"{name}: to {ceiling}", least / ours[name], goal, note)
        print_beside("transformers", theirs, ours)
        if with_taps:
            time_taps(server, shape, decodings[MANY])
    print_beside("vLLM", peers.vllm_times(shape.checkpoint(), shape, decodings, prefills), ours)


def dense(verdicts):
    many = [w.CONTEXT] * w.RUNS
    decodings = {
        ONE: many[:1],
        MANY: many,
        f"{MANY}, one at {w.LONG_CONTEXT}": [w.LONG_CONTEXT, *many[1:]],
    }
    prefills = {PREFILL: w.PROMPT, f"prefill {w.LONG_PROMPT}": w.LONG_PROMPT}
    serving(DENSE.fitted(), decodings, prefills, [0.8, 0.75, 0.65, 0.7, 0.55], verdicts, True)


def mixture(verdicts):
    decodings = {ONE: [w.CONTEXT], MANY: [w.CONTEXT] * w.RUNS}
    serving(MIXTURE.fitted(), decodings, {PREFILL: w.PROMPT}, [0.5, 0.6, 0.35], verdicts)


def studies(verdicts):
    """Patching and attribution, against fully batched hooks."""
    shape = DENSE.fitted()

    def prompts(count, length):
        return [random_ids(length, shape.vocab) for _ in range(count)]

    def patching(clean, corrupt):
        return w.patching_runs(shape, clean[0], corrupt[0])

    def patching_hooks(model, clean, corrupt):
        return peers.patch_with_hooks(model, clean[0], corrupt[0])

    def attribution(pairs):
        return (
            w.attribution_runs,
            lambda got: w.attribution_grid(got, shape, pairs),
            peers.attribute_with_autograd,
        )

    cases = [
        (
            f"patch {shape.blocks} blocks by {w.SHORT_PROMPT} positions",
            4,
            1,
            w.SHORT_PROMPT,
            patching,
            w.patching_grid,
            patching_hooks,
        ),
        (f"attribute {w.PAIRS} short pairs", 1.3, w.PAIRS, w.SHORT_PROMPT, *attribution(w.PAIRS)),
        (f"attribute one pair of {w.PROMPT}", 1, 1, w.PROMPT, *attribution(1)),
    ]
    model = shape.model()
    folder, done = shape.checkpoint(model), []
    for _, _, pairs, length, _, _, hooks in cases:
        inputs = prompts(pairs, length), prompts(pairs, length)
        [seconds] = w.best_seconds(lambda h=hooks, m=model, i=inputs: lambda: h(m, *i))
        done.append((inputs, hooks(model, *inputs).cpu(), seconds))
    del model
    free_card()
    with wire.Server(folder, "--prefix-cache-bytes", "0") as server:
        for (name, goal, _, _, runs, grid, _), (inputs, want, theirs) in zip(
            cases, done, strict=True
        ):
            request = runs(*inputs)
            error = typical_error(grid(server.trace(*request)).flatten(), want.flatten())
            verdicts.note(name, error, STUDY_TOLERANCE)
            [ours] = w.best_seconds(lambda request=request: w.sending(server, request))
            print_ratio(f"{name}: to PyTorch's hooks", theirs / ours, goal, f"{1e3 * ours:.1f} ms")


def variants(verdicts):
    """FP8 weights and --batch-invariant, against the server's usual rates."""
    shape = DENSE.fitted()
    folder = shape.checkpoint()
    free_card()
    ids, some = random_ids(w.PROMPT // 8, shape.vocab), w.RUNS // 4
    counts = {ONE: 1, f"decode {some} runs ": some, MANY: w.RUNS}

    def measure(*flags):
        with wire.Server(folder, *flags) as server:
            cases = [w.decoding(server, shape, [w.CONTEXT] * count) for count in counts.values()]
            times = w.step_seconds(*cases) + w.best_seconds(w.prefilling(server, shape, w.PROMPT))
            return logits_of(server, shape, ids), times

    want, usual = measure()
    # Rounding every weight to FP8 moves the logits far more than bfloat16's sums do.
    for label, flags, tolerance, goals in [
        ("FP8", ["--quantize", "mxfp8", "--dense-embeddings=false"], 0.5, [1.5, 1.3, None, 0.85]),
        ("--batch-invariant", ["--batch-invariant"], TOLERANCE, [0.8, None, 0.8, 0.8]),
    ]:
        got, times = measure(*flags)
        verdicts.note(
            f"{label}: logits, against the usual ones", typical_error(got, want), tolerance
        )
        for name, before, after, goal in zip([*counts, PREFILL], usual, times, goals, strict=True):
            if goal:
                print_ratio(
                    f"{label}, {name.strip()}: to usual",
                    before / after,
                    goal,
                    f"{1e3 * after:.2f} ms",
                )


def main():
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
    verdicts = Verdicts()
    {each.__name__: each for each in (dense, mixture, studies, variants)}[sys.argv[1]](verdicts)
    return verdicts.failures > 0


if __name__ == "__main__":
    sys.exit(main())
