"""Writes tests/engine/model/saved: fixtures with an adapter from PEFT, or as PyTorch's own files.

A folder NAME has only what differs from its fixture. expected.safetensors has its logits on the
fixture's prompt, as FIXTURE/NAME. Run this with PyTorch, transformers and PEFT.
"""

import json
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).resolve().parents[3] / "fixtures"
SAVED = FIXTURES.parent / "engine/model/saved"
EXPERTS = ["experts.1.w1", "experts.1.w3", "experts.2.w2"]

ADAPTERS = {
    "conv1d": (
        "gpt2_by_depth",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_bias": True},
    ),
    "conv1d_dora": ("gpt2_by_depth", {"target_modules": ["c_fc", "wte"], "use_dora": True}),
    "biases": ("gpt2_by_depth", {"target_modules": r".*\.1\.attn\.c_attn", "bias": "all"}),
    "all_linear": ("qwen3", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "llama3",
        {
            "target_modules": ["k_proj", "up_proj", "down_proj"],
            "exclude_modules": ["mlp.down_proj"],
            "layers_to_transform": [1],
            "rank_pattern": {"^up_proj": 9, "(gate|up)_proj": 5},
            "alpha_pattern": {r"layers\.\d\.self_attn.k_proj": 11},
        },
    ),
    "interleaved": ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "dora": ("llama3", {"target_modules": ["v_proj", "down_proj"], "use_dora": True}),
    "embeddings_alone": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "head_alone": ("gemma2", {"target_modules": ["lm_head"]}),
    "kept_tied": ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole_modules": (
        "gemma2",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "model.norm"]},
    ),
    "as_bin": ("olmo2", {"target_modules": ["o_proj"]}),
    "delta_net": ("qwen3_5_text", {"target_modules": "all-linear"}),
    "by_key_head": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba"]}),
    "mamba": ("mamba2", {"target_modules": ["in_proj", "embeddings"]}),
    "per_layer": ("gemma4_text", {"target_modules": "all-linear"}),
    "beside_experts": ("gemma4_mixture", {"target_modules": ["k_proj", "proj", "o_proj"]}),
    "biased_head": ("phi", {"target_modules": ["fc1", "dense", "lm_head"]}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def logits(model, fixture):
    prompt = json.loads((FIXTURES / fixture / "expected.json").read_text())["prompt"]
    return model.eval()(torch.tensor([prompt])).logits[0].detach().contiguous()


def write_adapter(name, fixture, options):
    tuned = peft.get_peft_model(
        load(FIXTURES / fixture), peft.LoraConfig(r=3, lora_alpha=5, **options)
    )
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.peft_config["default"].base_model_name_or_path = fixture
    tuned.save_pretrained(
        SAVED / name,
        safe_serialization=name != "as_bin",
        save_embedding_layers=name in ("head_alone", "kept_tied"),
    )
    (SAVED / name / "README.md").unlink()
    return logits(peft.PeftModel.from_pretrained(load(FIXTURES / fixture), SAVED / name), fixture)


def write_expert_adapter(name, fixture):
    """As PEFT wrote it while each expert was a module. Its logits are those of merging by hand."""
    weights, adapter = load_file(FIXTURES / fixture / "model.safetensors"), {}
    for module in (f"model.layers.0.block_sparse_moe.{inner}" for inner in [*EXPERTS, "gate"]):
        weight = weights[f"{module}.weight"]
        down, up = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(weight.shape[0], 2)
        weights[f"{module}.weight"] = weight + 8 / 2 * up @ down
        adapter[f"base_model.model.{module}.lora_A.weight"] = down
        adapter[f"base_model.model.{module}.lora_B.weight"] = up
    folder = SAVED / name
    folder.mkdir()
    save_file({key: value.float() for key, value in weights.items()}, folder / "model.safetensors")
    shutil.copy(FIXTURES / fixture / "config.json", folder)
    expected = logits(load(folder), fixture)
    shutil.rmtree(folder)
    peft.LoraConfig(r=2, target_modules=[*EXPERTS, "gate"]).save_pretrained(folder)
    save_file(adapter, folder / "adapter_model.safetensors")
    return expected


def with_other_strides(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def write_older(name, fixture):
    """The form before zip, with a tied head that shares its storage."""
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / fixture)
    for parameter in model.parameters():
        parameter.data = with_other_strides(parameter.data)
    (SAVED / name).mkdir()
    file = SAVED / name / "pytorch_model.bin"
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False)
    return logits(load(FIXTURES / fixture), fixture)


def write_shards(name, fixture):
    """Of a model under torch.compile."""
    weights = load_file(FIXTURES / fixture / "model.safetensors")
    tensors = [(f"_orig_mod.{key}", with_other_strides(value)) for key, value in weights.items()]
    (SAVED / name).mkdir()
    homes = {}
    for shard in (1, 2):
        file, part = f"pytorch_model-0000{shard}-of-00002.bin", dict(tensors[shard - 1 :: 2])
        torch.save(part, SAVED / name / file)
        homes |= dict.fromkeys(part, file)
    index = json.dumps({"metadata": {}, "weight_map": homes}, indent=1)
    (SAVED / name / "pytorch_model.bin.index.json").write_text(index + "\n")
    return logits(load(FIXTURES / fixture), fixture)


def main():
    torch.manual_seed(0)
    shutil.rmtree(SAVED, ignore_errors=True)
    expected = {
        f"{fixture}/{name}": write_adapter(name, fixture, options)
        for name, (fixture, options) in ADAPTERS.items()
    }
    for write, fixture, name in [
        (write_expert_adapter, "mixtral", "experts"),
        (write_older, "gpt2_by_depth", "older_bin"),
        (write_shards, "qwen3_moe", "sharded_bin"),
    ]:
        expected[f"{fixture}/{name}"] = write(name, fixture)
    save_file(expected, SAVED / "expected.safetensors")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    main()
