"""Gives the older and odder families the shape that the reference hooks, and changes no logit."""

import functools

import torch
import transformers

# Their attention cuts each head itself, before it calls the rotary.
CUT_HEADS = {"phi", "stablelm"}
ONE_NORM = {"cohere", "cohere2", "gptj", "phi"}
OWN_ATTENTION = {"gptj", "gpt_neo"}
TYPES = CUT_HEADS | ONE_NORM | OWN_ATTENTION | {"glm", "glm4", "granite", "opt", "phi3"}


def rotary(reference, rotate):
    """Stands in for apply_rotary_pos_emb, so that whole heads are tapped before it."""
    if reference.model.config.model_type == "gptj":
        return rotate

    def tapped(query, key, cos, sin):
        both, width = reference._prerope(query, key), cos.shape[-1]
        turned = rotate(*(x[..., :width] for x in both), cos, sin)
        return [torch.cat([new, x[..., width:]], -1) for new, x in zip(turned, both, strict=True)]

    return tapped


def _alias(module, **children):
    """Under other names too, with no change to their paths."""
    vars(module).update(children)


def _attend(attention, query, key, value, _mask=None):
    tokens = query.shape[2]
    seen = getattr(attention, "bias", torch.ones(1, 1, tokens, tokens).tril().bool())
    mask = torch.zeros(tokens, tokens).masked_fill(~seen[0, 0, :tokens, :tokens], -torch.inf)
    scale = 1 / getattr(attention, "scale_attn", 1)
    heads, pattern = transformers.AttentionInterface()["tapped"](
        attention, query, key, value, mask, scale
    )
    return heads.transpose(1, 2), pattern


def _tap_gptj_prerope(attention):
    split = attention._split_heads

    def tapped(x, heads, width, turns):  # the queries, the keys and then the values
        attention.calls += 1
        x = split(x, heads, width, turns)
        return (
            attention.tap(["keys_prerope", "queries_prerope"][attention.calls % 3 % 2], x)
            if turns
            else x
        )

    attention._split_heads, attention.calls = tapped, 0


def _run_opt_block(block, x, attention_mask=None, **_):
    x = (
        x
        + block.self_attn(hidden_states=block.input_layernorm(x), attention_mask=attention_mask)[0]
    )
    return x + block.mlp(block.post_attention_layernorm(x))


def _adapt_opt(base):
    """Its block has no MLP module, its queries are scaled early, and its positions take a mask."""
    decoder = base.decoder
    positions, look_up = decoder.embed_positions, decoder.embed_positions.forward
    positions.register_forward_pre_hook(
        lambda _, _args, options: ((options["position_ids"],), {}), with_kwargs=True
    )
    positions.forward = lambda ids: look_up(None, 0, ids)
    _alias(base, layers=decoder.layers, norm=decoder.final_layer_norm, wpe=positions)
    for block in decoder.layers:
        block.mlp = torch.nn.Sequential(block.fc1, block.activation_fn, block.fc2)
        _alias(block.mlp, c_fc=block.fc1, c_proj=block.fc2)
        _alias(
            block,
            input_layernorm=block.self_attn_layer_norm,
            post_attention_layernorm=block.final_layer_norm,
        )
        block.forward = functools.partial(_run_opt_block, block)
        block.self_attn.late_scaling, block.self_attn.scaling = block.self_attn.scaling, 1


def _adapt_block(block, family):
    if family == "gpt_neo":
        _alias(block, self_attn=block.attn.attention)
    attention, mlp = getattr(block, "self_attn", None) or block.attn, block.mlp
    for module, usual, own in [
        (attention, "o_proj", "out_proj"),
        (attention, "q_norm", "q_layernorm"),
        (attention, "k_norm", "k_layernorm"),
        (attention, "c_attn", "qkv_proj"),
        (mlp, "c_fc", "fc1"),
        (mlp, "c_fc", "fc_in"),
        (mlp, "c_proj", "fc2"),
        (mlp, "c_proj", "fc_out"),
        (block, "post_feedforward_layernorm", "post_mlp_layernorm"),
    ]:
        if hasattr(module, own):
            _alias(module, **{usual: getattr(module, own)})
    if family in ONE_NORM:
        block.use_parallel_residual = True
    if family in CUT_HEADS:
        attention.rotary_ndims = attention.head_dim
    if family in OWN_ATTENTION:
        attention._attn = functools.partial(_attend, attention)
    if family == "gptj":
        _tap_gptj_prerope(attention)
    if family == "phi3":
        keys = attention.num_key_value_heads * attention.head_dim
        rows = torch.arange(attention.qkv_proj.out_features)
        attention.qkv_rows = rows.split([len(rows) - 2 * keys, keys, keys])
    if family == "granite":
        attention.factor = mlp.factor = block.residual_multiplier


def adapt(model):
    base, family = model.base_model, model.config.model_type
    if family == "opt":
        _adapt_opt(base)
    if family == "granite":
        base.embed_tokens.factor = base.embedding_multiplier
    if family == "phi":
        _alias(base, norm=base.final_layernorm)
    for block in getattr(base, "layers", None) or base.h:
        _adapt_block(block, family)


def check(reference, folder):
    """The adapted model against an untouched one."""
    untouched = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = range(1, 24)
    with torch.no_grad():
        logits = untouched(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(reference(ids)["logits"], logits, atol=3e-5, rtol=0)
