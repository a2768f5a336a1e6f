"""transformers in float32 at its best, and the few tools that expertly written hooks need."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Otherwise glibc returns each large tensor to the kernel, and PyTorch pays for new pages."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def load(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, as one kernel
    # Its default attention is the fused one, wherever the family can use that.
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # aligned, and out of the mapped file
    return model.eval().requires_grad_(False)


def after(module: Module, change: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[Any]:
    """Shows `change` the module's output, which it may edit in place or replace."""
    handle: AbstractContextManager[Any] = module.register_forward_hook(lambda _, __, y: change(y))
    return handle


def before(
    module: Module, change: Callable[[Tensor], Tensor | None]
) -> AbstractContextManager[Any]:
    """Likewise its first argument. The newest hook comes first, so `resume` precedes a patch."""

    def hook(_: Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        changed = change(arguments[0])
        return None if changed is None else (changed, *arguments[1:])

    handle: AbstractContextManager[Any] = module.register_forward_pre_hook(hook, prepend=True)
    return handle


def child(module: Any, *names: str) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


class Hooked:
    """A GPT-2 or a family with Llama's names, with one set of names for both."""

    def __init__(self, folder: Path) -> None:
        with torch.inference_mode(False):  # or autograd could not use its weights
            self.model = load(folder)
        self.body = self.model.base_model
        is_gpt2 = self.model.config.model_type == "gpt2"
        self.blocks_name = "h" if is_gpt2 else "layers"
        self.blocks = getattr(self.body, self.blocks_name)
        self.final_norm = child(self.body, "ln_f", "norm", "norm_f")
        self.head = self.model.lm_head
        self.out_projections = [
            child(
                child(block, "attn", "self_attn", "linear_attn", "mixer"),
                "c_proj",
                "o_proj",
                "out_proj",
            )
            for block in self.blocks
        ]
        self.down_projections = [
            child(child(block, "mlp"), "c_proj", "down_proj") for block in self.blocks
        ]
        # transformers tells blocks of several kinds apart by their places in the list.
        self.can_resume = len(set(getattr(self.model.config, "layer_types", None) or "-")) == 1

    def forward(self, ids: Tensor, first: int = 0, stop: int | None = None) -> Tensor:
        """The final norm's output, from running blocks `first` to `stop` alone."""
        setattr(self.body, self.blocks_name, ModuleList(self.blocks[first:stop]))
        try:
            return self.body(ids, use_cache=False).last_hidden_state
        finally:
            setattr(self.body, self.blocks_name, self.blocks)

    def resume(self, stream: Tensor, first: int) -> Tensor:
        """Likewise, given the stream that enters block `first`."""
        if first == len(self.blocks):
            return self.final_norm(stream)
        with before(self.blocks[first], lambda _: stream):
            return self.forward(torch.zeros(stream.shape[:2], dtype=torch.long), first)

    def generate(self, ids: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Greedy tokens and their log-probabilities, without the overhead of `generate`."""
        cache, tokens, logprobs = None, [], []
        name = "cache_params" if self.model.config.model_type == "mamba2" else "past_key_values"
        for _ in range(steps):
            output = self.model(ids, **{name: cache}, use_cache=True, logits_to_keep=1)
            logprob, ids = output.logits.log_softmax(-1).max(-1)
            cache = output[name]
            tokens.append(ids)
            logprobs.append(logprob)
        return torch.cat(tokens, 1), torch.cat(logprobs, 1)


class Routing(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, notes which tokens of a batch had two experts tie for the last place."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tied = torch.zeros(tokens, dtype=torch.bool)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = function(*args, **kwargs or {})
        if function is torch.topk and args[0].shape[:-1] == self.tied.shape:
            last = found.values.amin(-1, keepdim=True)
            self.tied |= torch.isclose(args[0], last, rtol=1e-6, atol=0).sum(-1) > 1
        return found


@contextmanager
def recording(modules: list[Module], inputs: bool = False) -> Iterator[list[Tensor]]:
    """A list that gains the output, or the input, of each call of these modules."""
    seen: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context((before if inputs else after)(module, seen.append))
        yield seen
