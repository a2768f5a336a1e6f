"""Loads a model so that all its attention goes through the one that is registered as "tapped".

BLOOM, Falcon and MPT attend in their own code, and latent attention turns its keys before it
expands them. Their forward passes are put together again here from transformers' own parts, and
held against its untouched logits.
"""

import functools
import sys
import types
from unittest import mock

import classics
import torch
import transformers
from torch.nn import functional

OWN_ATTENTION = {"bloom", "falcon", "mpt"}


def is_latent(attention):
    return hasattr(attention, "kv_b_proj")


def _plain(_module, query, key, value, mask, scaling=None, bias=0, **_):
    heads = functional.scaled_dot_product_attention(
        query, key, value, mask + bias, scale=scaling, enable_gqa=True
    )
    return heads.transpose(1, 2), None


def _rotate_later(attention):
    """Turns whole queries and keys, so that both can be tapped before the rotary."""
    modeling, own = sys.modules[type(attention).__module__], attention.forward
    name = "apply_rotary_pos_emb" if hasattr(modeling, "rotate_half") else "apply_rotary_emb"
    name += "_interleave" * bool(getattr(attention.config, "rope_interleave", False))
    rotate, angles, first = getattr(modeling, name), [], attention.qk_nope_head_dim

    def note(query, key, *given):
        angles[:] = given
        return query, key

    def attend(module, query, key, *rest, **options):
        named = {"queries_prerope": query, "keys_prerope": key}
        both = [module.tap(leaf, x.transpose(1, 2)).transpose(1, 2) for leaf, x in named.items()]
        turned = rotate(*(x[..., first:].contiguous() for x in both), *angles)
        both = [torch.cat([x[..., :first], end], -1) for x, end in zip(both, turned, strict=True)]
        return module.attend(module, *both, *rest, **options)

    def forward(*args, **options):
        interface = types.SimpleNamespace(get_interface=lambda *_: attend)
        with mock.patch.dict(vars(modeling), {name: note, "ALL_ATTENTION_FUNCTIONS": interface}):
            return own(*args, **options)

    attention.forward = forward
    attention.kv_b_proj.register_forward_pre_hook(lambda _, args: args[0][:, 0])  # one shared head


def _split(attention, qkv):
    """Queries, keys and values, each [1, heads, tokens, head_dim]."""
    if hasattr(attention, "_reshape"):
        return attention._reshape(qkv)
    if hasattr(attention, "Wqkv"):
        return [x.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2) for x in qkv.chunk(3, -1)]
    query, key, value = (x.transpose(1, 2) for x in attention._split_heads(qkv))
    copies = key.shape[1] // attention.num_kv_heads
    return query, key[:, ::copies], value[:, ::copies]


def _attend(attention, x, alibi, angles):
    qkv, tokens, bias = attention.query_key_value(x), x.shape[1], 0
    limit = getattr(attention, "clip_qkv", None)
    query, key, value = _split(attention, qkv.clamp(-limit, limit) if limit else qkv)
    if alibi is None:
        query, key = sys.modules[type(attention).__module__].apply_rotary_pos_emb(
            query, key, *angles
        )
    else:  # Ours counts from the query's own position, which changes no probability.
        by_key = alibi.reshape(query.shape[1], -1)[:, -tokens:].to(x.dtype)
        bias = (by_key[:, None, :] - by_key[:, :, None]) * getattr(attention, "beta", 1)
    mask = torch.full((tokens, tokens), -torch.inf, dtype=x.dtype).triu(1)
    scaling = getattr(attention, "softmax_scale", None)
    heads, _ = attention.attend(attention, query, key, value, mask, scaling, bias=bias)
    return attention.dense(heads.flatten(2))


def _run_block(block, x, alibi=None, position_bias=None, position_embeddings=None, **_):
    attention, mlp = block.self_attn, block.mlp
    mlp_norm = getattr(block, "post_attention_layernorm", None)
    normed = block.input_layernorm(x)
    mixed = attention(normed, position_bias if alibi is None else alibi, position_embeddings)
    if block.use_parallel_residual:
        return x + mixed + mlp(mlp_norm(x) if mlp_norm else normed), None
    x = getattr(attention, "tap_sum", torch.clone)(x + mixed)
    fed = mlp(mlp_norm(x))
    return getattr(mlp, "tap_sum", torch.clone)(x + fed), None


def _alias(module, **names):
    """Gives children the names that other families have for them, and keeps their paths."""
    for usual, own in names.items():
        found = [getattr(module, name) for name in own.split() if hasattr(module, name)]
        if found:
            vars(module)[usual] = found[0]


def _rebuild(block, config):
    """A module that adds the stream to its result gets a `tap_sum` for that sum."""
    _alias(block, self_attn="self_attention attn", mlp="ffn", input_layernorm="ln_attn norm_1")
    _alias(block, post_attention_layernorm="ln_mlp norm_2")
    attention, mlp, own_mlp = block.self_attn, block.mlp, block.mlp.forward
    _alias(attention, query_key_value="Wqkv", dense="out_proj")
    _alias(mlp, dense_h_to_4h="up_proj")
    rows = torch.arange(attention.query_key_value.out_features)[None, None]
    attention.qkv_rows = [part.flatten() for part in _split(attention, rows)]
    attention.forward = functools.partial(_attend, attention)
    block.forward = functools.partial(_run_block, block)
    block.use_parallel_residual = getattr(config, "parallel_attn", False)
    if config.model_type == "bloom":
        attention.tap_sum = torch.clone
    if config.model_type != "falcon":
        mlp.tap_sum = torch.clone
        mlp.forward = lambda x: own_mlp(x, torch.zeros_like(x))


def _reshape(model):
    base, config = model.base_model, model.config
    _alias(base, layers="h blocks", norm="ln_f norm_f")
    if config.model_type == "mpt":  # transformers passes over this key; MosaicML's code heeds it.
        base.build_mpt_alibi_tensor = functools.partial(
            base.build_mpt_alibi_tensor, alibi_bias_max=config.attn_config.alibi_bias_max
        )
    ids = torch.arange(1, 24)[None]
    untouched = model(ids, use_cache=False).logits
    for block in base.layers:
        if config.model_type in OWN_ATTENTION:
            _rebuild(block, config)
        else:
            _rotate_later(block.self_attn)
        block.self_attn.attend, block.self_attn.tap = _plain, lambda _, x: x
    torch.testing.assert_close(model(ids, use_cache=False).logits, untouched, atol=3e-5, rtol=0)
    for block in base.layers:
        block.self_attn.attend = transformers.AttentionInterface()["tapped"]


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    reshaped = config.model_type in OWN_ATTENTION or hasattr(config, "kv_lora_rank")
    # Falcon's eager attention adds ALiBi twice.
    own = "sdpa" if config.model_type == "falcon" else "eager"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation=own
        if reshaped or config.model_type in classics.OWN_ATTENTION
        else "tapped",
        experts_implementation="eager",
    )
    if reshaped:
        with torch.no_grad():
            _reshape(model.eval())
    if config.model_type in classics.TYPES:
        classics.adapt(model)
    return model
