"""Engines that run a model and tap nothing, as peers. Each gives no jobs unless it is installed."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from harness import Bench
from torch import Tensor
from transformers import AutoConfig

DISTRIBUTIONS = {"openvino": "openvino", "llama_cpp": "llama-cpp-python"}
LLAMA_CPP_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
Jobs = dict[str, Callable[[], Any]]


def installed() -> list[str]:
    return [module for module in DISTRIBUTIONS if importlib.util.find_spec(module)]


def can_run(module: str, bench: Bench) -> bool:
    family = bench.hooked.model.config.model_type
    return bench.has_peers and module in installed() and family in ("gpt2", "llama")


class LastLogits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False, logits_to_keep=1).logits.flatten()


@functools.cache
def try_loading(name: str, load: Callable[..., Any], *arguments: Any) -> Any:
    """None if the peer cannot take the model or gives wrong logits, which is no fault of ours."""
    try:
        return load(*arguments)
    except Exception as error:
        print(f"  going on without {name}: {error!r:.200}")
        return None


def compile_with_openvino(bench: Bench, length: int) -> Any:
    """For this one length, in float32. Left alone, it takes bfloat16 where a processor has that."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports its use
    import openvino as ov

    with torch.inference_mode(False):
        ids = torch.zeros(1, length, dtype=torch.long)
        graph = ov.convert_model(torch.export.export(LastLogits(bench.hooked.model), (ids,)))
    graph.reshape([1, length])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": bench.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return ov.compile_model(graph, "CPU", settings)


def openvino(bench: Bench, ids: Tensor) -> Jobs:
    """The last logits of one prompt."""
    if not can_run("openvino", bench):
        return {}
    model = try_loading("openvino", compile_with_openvino, bench, ids.shape[1])
    return {"openvino": lambda: torch.tensor(model(ids.numpy())[0])} if model else {}


def load_llama_cpp(bench: Bench, form: str, runs: int, length: int) -> Any:
    import ggml

    return ggml.load(bench, form, runs, length)


def llama_cpp(bench: Bench, ids: Tensor, steps: int, *forms: str) -> Jobs:
    """Generation, by default with the stored type and with float16, which is often its faster."""
    if not can_run("llama_cpp", bench):
        return {}
    runs, length = ids.shape
    stored = LLAMA_CPP_TYPES.get(AutoConfig.from_pretrained(bench.folder).dtype, "F32")
    jobs: Jobs = {}
    for form in forms or (stored, "F16"):
        name = f"llama.cpp, {form}"
        if peer := try_loading(name, load_llama_cpp, bench, form, runs, length + steps - 1):
            jobs[name] = functools.partial(peer.generate, ids, steps)
    return jobs
