"""Random models, made by transformers, and how their results are compared."""

import os
import traceback
from contextlib import ExitStack, contextmanager

import torch
import transformers

REHEARSAL = bool(os.environ.get("LAYERTAP_GPU_CHECK_REHEARSAL"))
DEVICE = "cpu" if REHEARSAL else "cuda"

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_float32_matmul_precision("highest")


def configure(model_type, config):
    return transformers.AutoConfig.for_model(
        model_type, bos_token_id=0, eos_token_id=0, pad_token_id=None, **config
    )


def random_model(model_type, config, dtype, **options):
    """Its weights keep values near 1, and its gains and biases are not the trivial ones.

    The same arguments give the same weights.
    """
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            configure(model_type, config), dtype=dtype, **options
        )
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model.eval()


def blocks_of(model):
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


@contextmanager
def hooked(model, change):
    """Calls `change(block, stream)` on each block's output, which it may edit in place."""

    def hook_for(block):
        def hook(_module, _inputs, output):
            change(block, output[0] if isinstance(output, tuple) else output)

        return hook

    with ExitStack() as hooks:
        for block, module in enumerate(blocks_of(model)):
            hooks.enter_context(module.register_forward_hook(hook_for(block)))
        yield


def as_batch(*prompts):
    return torch.tensor(prompts, device=DEVICE)


_prompts = torch.Generator().manual_seed(1)


def random_ids(count, vocab):
    return torch.randint(1, vocab, (count,), generator=_prompts).tolist()


def row_errors(got, want):
    """Each row's error, as a share of its length. NaN counts as infinite."""
    if got.shape != want.shape:
        return torch.tensor([float("inf")])
    got, want = got.double().cpu(), want.double().cpu()
    return ((got - want).norm(dim=-1) / want.norm(dim=-1)).nan_to_num(float("inf")).flatten()


def relative_error(got, want):
    return float(row_errors(got, want).max())


class Verdicts:
    """Prints each comparison as a line of a table, and goes on after one that fails."""

    def __init__(self):
        self.failures = 0
        print(f"{'':52} {'error':>8} {'allowed':>8}")

    def note(self, name, error, tolerance):
        self.failures += not error <= tolerance
        verdict = "ok" if error <= tolerance else "WRONG"
        print(f"{name:52} {error:8.1e} {tolerance:8.1e}  {verdict}")

    def check(self, name, tolerance, measure, *arguments):
        try:
            error = measure(*arguments)
        except Exception:
            traceback.print_exc()
            error = float("inf")
        self.note(name, error, tolerance)
