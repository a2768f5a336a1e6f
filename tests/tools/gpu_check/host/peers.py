"""The same work by transformers with hooks and by vLLM, and the card's own ceilings."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time

import programs
import torch
from models import DEVICE, REHEARSAL, as_batch, hooked, random_ids
from workloads import STEPS, best_seconds


def ceilings():
    """Bytes a second, read and written, and cuBLAS's operations a second."""
    side = 128 if REHEARSAL else 8192
    a, b = (torch.randn(side, side, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    source = torch.ones(4 * side * side, device=DEVICE)
    copy = torch.empty_like(source)
    copying, multiplying = best_seconds(
        lambda: lambda: [copy.copy_(source) for _ in range(10)],
        lambda: lambda: [a @ b for _ in range(10)],
    )
    return 10 * 2 * source.nbytes / copying, 10 * 2 * side**3 / multiplying


@torch.inference_mode()
def transformers_step(model, runs, context):
    """The seconds of a decoding step, without the overhead of `generate`."""
    vocab, steps = model.config.vocab_size, max(2, STEPS // 8)
    prompts = as_batch(*(random_ids(context, vocab) for _ in range(runs)))
    cache = model(prompts, logits_to_keep=1).past_key_values

    def decode():
        ids = prompts[:, -1:]
        for _ in range(steps):
            ids = model(ids, past_key_values=cache).logits.argmax(-1)

    return best_seconds(lambda: decode)[0] / steps


@torch.inference_mode()
def transformers_prefill(model, length):
    ids = as_batch(random_ids(length, model.config.vocab_size))
    return best_seconds(lambda: lambda: model(ids, logits_to_keep=1, use_cache=False))[0]


def metric_of(model, **inputs):
    logits = model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1].float()
    return logits[:, 5] - logits[:, 9]


def streams_of(model, ids):
    streams = []
    with torch.no_grad(), hooked(model, lambda _, stream: streams.append(stream)):
        model.base_model(ids, use_cache=False)
    return streams


def patch_with_hooks(model, clean, corrupt):
    """One batch, with a row for each block and position."""
    streams, length = streams_of(model, as_batch(clean)), len(clean)
    positions = torch.arange(length, device=DEVICE)

    def patch(block, stream):
        stream[block * length + positions, positions] = streams[block][0]

    with torch.no_grad(), hooked(model, patch):
        return metric_of(model, input_ids=as_batch(corrupt).expand(len(streams) * length, -1))


def attribute_with_autograd(model, cleans, corrupts):
    """[block, pair, position], from one batch each way."""
    wanted, streams = streams_of(model, as_batch(*cleans)), []
    embeddings = model.get_input_embeddings()(as_batch(*corrupts)).requires_grad_()
    with hooked(model, lambda _, stream: streams.append(stream)):
        metric = metric_of(model, inputs_embeds=embeddings).sum()
    gradients = torch.autograd.grad(metric, streams)
    effects = zip(wanted, streams, gradients, strict=True)
    return torch.stack([((c - x.detach()).float() * g).sum(-1) for c, x, g in effects])


def vllm_times(folder, shape, decodings, prefills):
    """By case, as vllm_peer.py gives them. Empty where vLLM is not installed, or fails."""
    if REHEARSAL or not importlib.util.find_spec("vllm"):
        print("vLLM is not installed here, so it is not timed.")
        return {}
    cases = json.dumps({"vocab": shape.vocab, "decodings": decodings, "prefills": prefills})
    command = [sys.executable, programs.HERE / "vllm_peer.py", folder]
    # It has what is left of the stage's time. Files, since its workers would hold pipes open.
    seconds = float(os.environ["LAYERTAP_GPU_CHECK_DEADLINE"]) - time.monotonic() - 10
    with tempfile.TemporaryFile("w+") as log:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                command,
                input=cases,
                stdout=log,
                stderr=log,
                text=True,
                timeout=seconds,
                check=False,
            )
        log.seek(0)
        output = log.read()
    lines = [line for line in output.splitlines() if line.startswith("times: ")]
    if not lines:
        print("vLLM failed or ran out of time. Name this stage alone to give it more.")
        print(output[-1500:])
    return json.loads(lines[0].removeprefix("times: ")) if lines else {}
