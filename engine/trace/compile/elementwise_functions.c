#include "trace/compile/elementwise_functions.h"

#include <math.h>

static lt_term *build_instruction(lt_builder *c) {
    lt_term *arguments[3] = {c->first};
    for (int i = 1; i < lt_function_arguments((lt_function)c->variant); i++)
        arguments[i] = lt_tensor_argument(c, i);
    return lt_build_apply(c, (lt_function)c->variant, arguments);
}

static lt_term *build_gelu(lt_builder *c) {
    const bool approximate = lt_choice_argument(c, 1, (const char *[3]){"none", "tanh"});
    return approximate ? LT_APPLY(c, GELU_TANH, c->first) : LT_APPLY(c, GELU, c->first);
}

// A large element must not reach exp, whose infinity would make its gradient NaN.
static lt_term *build_softplus(lt_builder *c) {
    lt_term *beta = lt_is_given(c, 1) ? lt_tensor_argument(c, 1) : NULL;
    lt_term *scaled = beta ? LT_APPLY(c, MULTIPLY, c->first, beta) : c->first;
    lt_term *is_large = LT_APPLY(c, GREATER, scaled, lt_tensor_argument_or(c, 2, 20));
    lt_term *small = LT_APPLY(c, WHERE, is_large, lt_build_number(c, 0), scaled);
    lt_term *curve = LT_APPLY(c, LOG1P, LT_APPLY(c, EXP, small));
    return LT_APPLY(c, WHERE, is_large, c->first, beta ? LT_APPLY(c, DIVIDE, curve, beta) : curve);
}

static lt_term *build_sign(lt_builder *c) {
    lt_term *positive = LT_WITH_NUMBER(c, GREATER, c->first, 0);
    lt_term *sign = LT_APPLY(c, SUBTRACT, positive, LT_WITH_NUMBER(c, LESS, c->first, 0));
    sign->boolean = false;
    return sign;
}

static lt_term *build_round(lt_builder *c) {
    const int64_t decimals = lt_integer_argument(c, 1, 0);
    if (decimals < -38 || decimals > 38)
        return lt_build_refusal(c, c->arguments[1].at, "decimals is from -38 to 38");
    if (decimals == 0)
        return LT_APPLY(c, ROUND, c->first);
    lt_term *scale = lt_build_number(c, pow(10, fabs((double)decimals)));
    if (decimals < 0)
        return LT_APPLY(c, MULTIPLY, LT_APPLY(c, ROUND, LT_APPLY(c, DIVIDE, c->first, scale)),
                        scale);
    return LT_APPLY(c, DIVIDE, LT_APPLY(c, ROUND, LT_APPLY(c, MULTIPLY, c->first, scale)), scale);
}

// An element on a bound keeps all of its gradient, where `maximum` would halve it.
static lt_term *bounded(lt_builder *c, lt_term *a, lt_function beyond, int argument) {
    if (!lt_is_given(c, argument))
        return a;
    lt_term *bound = lt_tensor_argument(c, argument);
    lt_term *is_beyond = lt_build_apply(c, beyond, (lt_term *[3]){a, bound});
    if (bound->kind != LT_TERM_NUMBER) // A bound that is NaN wins.
        is_beyond = LT_APPLY(c, ADD, is_beyond, LT_APPLY(c, NOT_EQUAL, bound, bound));
    return LT_APPLY(c, WHERE, is_beyond, bound, a);
}

static lt_term *build_clamp(lt_builder *c) {
    if (!lt_is_given(c, 1) && !lt_is_given(c, 2))
        return lt_build_refusal(c, c->at, "give min, max or both");
    return bounded(c, bounded(c, c->first, LT_FN_LESS, 1), LT_FN_GREATER, 2);
}

// Here a sum of comparisons may be 2, where PyTorch's is true.
static lt_term *as_bits(lt_builder *c, lt_term *a) {
    if (!a->integral)
        return lt_build_refusal(c, c->at,
                                "it takes comparisons or integers, and not floats. Put each "
                                "comparison in parentheses, and write a mask as (mask != 0)");
    return a->boolean ? LT_WITH_NUMBER(c, NOT_EQUAL, a, 0) : a;
}

lt_term *lt_build_bitwise(lt_builder *c, lt_function function, lt_term *left, lt_term *right) {
    left = as_bits(c, left);
    return lt_build_apply(c, function, (lt_term *[3]){left, as_bits(c, right)});
}

lt_term *lt_build_inversion(lt_builder *c, lt_term *a) {
    if (a->boolean)
        return LT_WITH_NUMBER(c, EQUAL, a, 0);
    return LT_APPLY(c, SUBTRACT, lt_build_number(c, -1), as_bits(c, a));
}

#define UNARY(name, function) \
    { name, build_instruction, 1, {"a"}, LT_FN_##function }

const lt_builtin lt_elementwise_functions[] = {
    UNARY("relu", RELU),
    UNARY("tanh", TANH),
    UNARY("sigmoid", SIGMOID),
    UNARY("silu", SILU),
    UNARY("hardswish", HARDSWISH),
    UNARY("exp", EXP),
    UNARY("log", LOG),
    UNARY("log1p", LOG1P),
    UNARY("sin", SIN),
    UNARY("cos", COS),
    UNARY("sqrt", SQRT),
    UNARY("abs", ABS),
    UNARY("floor", FLOOR),
    UNARY("identity", IDENTITY),
    {"gelu", build_gelu, 1, {"a", "approximate"}},
    {"softplus", build_softplus, 1, {"a", "beta", "threshold"}},
    {"sign", build_sign, 1, {"a"}},
    {"round", build_round, 1, {"a", "decimals"}},
    {"clamp", build_clamp, 1, {"a", "min", "max"}},
    {"maximum", build_instruction, 2, {"a", "b"}, LT_FN_MAXIMUM},
    {"minimum", build_instruction, 2, {"a", "b"}, LT_FN_MINIMUM},
    {"multiply_add", build_instruction, 3, {"a", "b", "c"}, LT_FN_MULTIPLY_ADD},
    {"where", build_instruction, 3, {"condition", "a", "b"}, LT_FN_WHERE, .method_of_second = true},
    {0},
};
