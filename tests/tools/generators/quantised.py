"""Writes the quantised checkpoints in this folder, and expected.safetensors.

That file holds what transformers computes in float32 with the same weights dequantised: for each
checkpoint, and for some of tests/fixtures under --quantize. Run it with PyTorch, transformers 5.17
or later, accelerate and compressed-tensors 0.21 or later.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.integrations.finegrained_fp8 import Fp8Quantize

TESTS = Path(__file__).resolve().parents[2]
FOLDER = TESTS / "engine/runtime/quantised"
sys.path.insert(0, str(TESTS / "tools/bench"))

from rounding import round_weights  # noqa: E402

PROMPT = [3, 17, 5, 29, 11, 2, 23, 7, 13]

# The fixture, the format, and whether the embeddings stay dense.
QUANTISED_AT_LOAD = [
    ("llama", "mxfp8", False),
    ("llama", "mxfp4", True),
    ("gpt2", "mxfp4", False),
    ("gpt2", "nvfp4", False),
    ("gpt_neox", "nvfp4", False),
    ("qwen3", "nvfp4", False),
    ("mixtral", "mxfp4", False),
    ("olmoe", "mxfp8", False),
    ("gpt_oss", "mxfp4", False),
    ("gemma4_text", "mxfp8", False),
    ("gemma4_mixture", "mxfp8", False),
    ("qwen2_moe", "mxfp4", False),
]


def results(name, model):
    """The logits, and the gradient of one of them at the embeddings."""
    embedded = []
    model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[2]))
    logits = model.eval().requires_grad_(True)(torch.tensor([PROMPT])).logits[0]
    (gradient,) = torch.autograd.grad(logits[-1, 5], embedded)
    return {f"{name}.logits": logits[-3:].detach().clone(), f"{name}.gradient": gradient[0]}


# --quantize


def quantised_at_load(fixture, form, dense_embeddings):
    folder = TESTS / "fixtures" / fixture
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    round_weights(model, form, dense_embeddings)
    return results(f"{fixture}.{form}", model)


# Checkpoints


def small_model(hidden, intermediate, family="llama", **options):
    torch.manual_seed(hidden + intermediate)
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=1,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_attention_heads=2,
        head_dim=16,
        vocab_size=32,
        max_position_embeddings=32,
        **{"num_key_value_heads": 1, **options},
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.dim() > 1:  # Sizes vary, so that a scale in the wrong place shows.
            rows, columns = (torch.linspace(0.3, 1.5, length) for length in weight.shape[-2:])
            noise = torch.randn(weight.shape) * rows[:, None] * columns / len(columns) ** 0.5
            weight.data = noise.bfloat16()
    return model


def calibrate(module):
    """Scales by the largest magnitudes, as a plain observer chooses them."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        rows = len(weight)
    padded = pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    largest = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3))
    outer = None
    if args.strategy == "tensor_group":
        outer = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(-largest, largest, args, outer)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    for name in ["input_scale", "input_global_scale"]:
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def dequantised(stored, name, args):
    """By the library, but in float32, where it would round to bfloat16."""
    codes = stored.get(f"{name}.weight")
    if codes is None:
        packed = stored[f"{name}.weight_packed"]
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1])
    scale = stored[f"{name}.weight_scale"]
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    outer = stored.get(f"{name}.weight_global_scale")
    return dequantize(codes, scale.float(), args=args, global_scale=outer, dtype=torch.float32)


def save(model, name):
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    model.save_pretrained(FOLDER / name)
    (FOLDER / name / "generation_config.json").unlink()
    return FOLDER / name


def compressed(name, preset, *sizes):
    model, scheme = small_model(*sizes), preset_name_to_scheme(preset, ["Linear"])
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    names = [path for path, module in model.named_modules() if hasattr(module, "weight_scale")]
    for path in names:
        calibrate(model.get_submodule(path))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = save(model, name)
    compressor.update_config(folder)

    loaded = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    stored, plain = load_file(folder / "model.safetensors"), small_model(*sizes).float()
    for path in names:
        weight = plain.get_submodule(path).weight.data = dequantised(stored, path, scheme.weights)
        theirs = loaded.get_submodule(path).weight.float()
        torch.testing.assert_close(weight, theirs, rtol=2**-7, atol=0)
    return results(name, plain)


def fine_grained(name):
    """transformers leaves dense what blocks of 128 do not tile: here, all but the experts."""
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    model = small_model(256, 128, "qwen3_moe", **experts)
    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head", "self_attn", "mlp.gate"])
    folder = save(model, name)
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored = quantiser.convert(load_file(folder / "model.safetensors"))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    stated = model.config.to_diff_dict() | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
    return results(name, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def deepseek(name):
    """As DeepSeek publishes V3: FP8 in blocks of 128, which need not tile a matrix."""
    latents = {
        "q_lora_rank": 16,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 16,
        "v_head_dim": 8,
    }
    experts = {
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    }
    folder = save(
        small_model(144, 16, "deepseek_v3", **latents, **experts, num_key_value_heads=2), name
    )
    stored = load_file(folder / "model.safetensors")
    plain = {key: weight.float() for key, weight in stored.items()}
    for key, weight in plain.items():
        if "_proj" not in key:
            continue
        rows, columns = weight.shape
        blocks = pad(weight, (0, -columns % 128, 0, -rows % 128))
        scales = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        stored[key], stored[f"{key}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
        weight.copy_(stored[key].float() * spread)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    expected = results(name, model)

    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    stated = json.loads((folder / "config.json").read_text())
    stated["quantization_config"] = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    }
    (folder / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
    return expected


def gpt_oss(name):
    """Random codes and scales, under the names and in the shapes that OpenAI published."""
    model = small_model(64, 32, "gpt_oss", num_local_experts=3, num_experts_per_tok=2)
    folder = save(model, name)
    stored = load_file(folder / "model.safetensors")
    for stack in [key for key in stored if key.endswith("_proj")]:
        experts, columns, rows = stored.pop(stack).shape
        shape = (experts, rows, columns // 32)
        stored[f"{stack}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        stored[f"{stack}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    dense = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    method = {"modules_to_not_convert": dense, "quant_method": "mxfp4"}
    stated = model.config.to_diff_dict() | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(stated, indent=2) + "\n")
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager"
    )
    return results(name, loaded.float())


def main():
    expected = fine_grained("plain_fp8") | gpt_oss("gpt_oss") | deepseek("deepseek")
    expected |= compressed("fp8_tensor", "FP8", 32, 48)
    expected |= compressed("fp8_row", "FP8_DYNAMIC", 32, 48)
    expected |= compressed("fp8_block", "FP8_BLOCK", 136, 144)
    expected |= compressed("nvfp4", "NVFP4", 48, 64)
    expected |= compressed("mxfp4", "MXFP4A16", 32, 64)
    expected |= compressed("mxfp8", "MXFP8A16", 32, 64)
    for case in QUANTISED_AT_LOAD:
        expected |= quantised_at_load(*case)
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
