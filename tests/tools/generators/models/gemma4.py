"""Hooks what Gemma 4 has beyond Gemma 3, for the reference."""

import mixtures


def rotary(reference, rotate):
    """It turns the queries and then any keys, in a call each."""

    def tapped(x, *rest, **options):
        attention = reference._attending
        name, attention.turns_keys = "keys" if attention.turns_keys else "queries", True
        return rotate(attention.tap(f"{name}_prerope", x), *rest, **options)

    return tapped


def share_keys(attention, lent):
    """transformers puts the keys aside before the reference can edit them."""
    tap_own = attention.tap_keys

    def tap_keys(key, value):
        if not attention.is_kv_shared_layer:
            lent[attention.layer_type] = tap_own(key, value)
        return lent[attention.layer_type]

    attention.tap_keys = tap_keys
    attention.register_forward_pre_hook(lambda module, _: setattr(module, "turns_keys", False))


def _hook_mixture(reference, block, at):
    router, module = block.router, reference._module
    module(router.norm, f"{at}.router_norm")
    seen = {}
    module(router.proj, f"{at}.router", output=f"{at}.router_logits")
    router.proj.register_forward_hook(lambda _module, _args, out: seen.update(edited=out))
    router.register_forward_hook(
        lambda _module, _args, out: mixtures.reroute(
            reference, router, at, out, seen["edited"], seen["edited"]
        )
    )
    for name, parameter in router.named_parameters(recurse=False):
        reference.weights[f"{at}.router.{name}"] = parameter
        reference.weights[f"{reference._paths[router]}.{name}"] = parameter
    module(block.pre_feedforward_layernorm_2, f"{at}.experts_norm")
    mixtures.hook_experts(reference, block.experts, at, None)
    routed, shared = f"{at}.routed_output", f"{at}.shared_expert_output"
    module(block.post_feedforward_layernorm_2, f"{at}.experts_post_norm", output=routed)
    module(block.post_feedforward_layernorm_1, f"{at}.dense_post_norm", output=shared)


def _hook_per_layer_term(reference, block, at):
    block.register_forward_pre_hook(
        lambda _, args: (args[0], reference._tap(f"{at}.per_layer_input", args[1]), *args[2:])
    )
    reference._module(block.per_layer_input_gate, f"{at}.per_layer_input_gate")
    reference._module(block.per_layer_projection, f"{at}.per_layer_projection")
    norm, output = block.post_per_layer_input_norm, f"{at}.per_layer_output"
    reference._module(norm, f"{at}.post_per_layer_input_norm", output=output)


def hook(reference):
    base, lent = reference.model.base_model, {}
    for name in (
        "embed_tokens_per_layer",
        "per_layer_model_projection",
        "per_layer_projection_norm",
    ):
        if hasattr(base, name):
            mixtures.note_weights(reference, getattr(base, name), name)
    for i, block in enumerate(reference.blocks):
        at = f"layers.{i}"
        share_keys(block.self_attn, lent)
        reference._module(getattr(block.self_attn, "v_norm", None), f"{at}.self_attn.v_norm")
        reference.weights[f"{at}.layer_scalar"] = block.layer_scalar
        if hasattr(block, "router"):
            _hook_mixture(reference, block, f"{at}.mlp")
        if hasattr(block, "per_layer_input_gate"):
            _hook_per_layer_term(reference, block, at)
