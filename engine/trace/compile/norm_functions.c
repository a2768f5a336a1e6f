#include "trace/compile/norm_functions.h"

#include "base/util.h"
#include "trace/compile/reduction_functions.h"

#include <string.h>

static lt_term *build_rms_norm(lt_builder *c) {
    lt_term draft = {LT_TERM_RMS_NORM, .inputs = {c->first}, .norm = {.axes = 1}};
    if (lt_is_given(c, 1)) {
        draft.inputs[1] = lt_tensor_argument(c, 1);
        draft.norm.axes = draft.inputs[1]->shape.rank;
    }
    draft.norm.epsilon = (float)lt_number_argument(c, 2, 1e-6);
    draft.norm.gemma = lt_choice_argument(c, 3, (const char *[3]){"llama", "gemma"});
    draft.norm.half_precision = lt_choice_argument(c, 4, (const char *[3]){"float32", "float16"});
    draft.can_fault = draft.norm.half_precision;
    return lt_build(c, &draft);
}

// How many of the last axes a layer norm works over.
static int normalised_axes(lt_builder *c) {
    const lt_tensor *shape = &c->first->shape;
    int64_t lengths[LT_MAX_RANK] = {0};
    const int count = lt_is_given(c, 1) ? lt_integers_argument(c, 1, lengths) : 1;
    if (count >= 1 && count <= shape->rank &&
        (!lt_is_given(c, 1) ||
         memcmp(lengths, shape->shape + shape->rank - count, (size_t)count * sizeof *lengths) == 0))
        return count;
    lt_build_refusal(c, c->at, "normalized_shape must be the last lengths of %s",
                     lt_shape_text(shape).text);
    return 0;
}

static lt_term *build_layer_norm(lt_builder *c) {
    const int count = normalised_axes(c);
    const unsigned axes = ((1U << count) - 1) << (c->first->shape.rank - count);
    lt_term *centred = LT_APPLY(c, SUBTRACT, c->first, lt_build_mean(c, c->first, axes));
    const lt_norm_attributes how = {(float)lt_number_argument(c, 4, 1e-5), count};
    lt_term *normed = lt_build(c, &(lt_term){LT_TERM_RMS_NORM, .inputs = {centred}, .norm = how});
    if (lt_is_given(c, 2))
        normed = LT_APPLY(c, MULTIPLY, normed, lt_tensor_argument(c, 2));
    return lt_is_given(c, 3) ? LT_APPLY(c, ADD, normed, lt_tensor_argument(c, 3)) : normed;
}

static lt_term *build_normalize(lt_builder *c) {
    const double p = lt_number_argument(c, 1, 2);
    const unsigned axes = lt_is_given(c, 2)
                              ? lt_reduced_axes_argument(c, 2)
                              : 1U << lt_axis_argument(c, 2, -1, c->first->shape.rank);
    lt_term *length = lt_build_norm(c, c->first, p, axes),
            *least = lt_tensor_argument_or(c, 3, 1e-12);
    length = LT_APPLY(c, WHERE, LT_APPLY(c, LESS, length, least), least, length);
    return LT_APPLY(c, DIVIDE, c->first, length);
}

// PyTorch raises a short length to `least`, but differentiates it as if it had not.
static lt_term *length_for_cosine(lt_builder *c, lt_term *a, lt_term *products, int axis,
                                  lt_term *least) {
    const int own = axis - (products->shape.rank - a->shape.rank);
    const bool is_stretched = own < 0 || a->shape.shape[own] != products->shape.shape[axis];
    lt_term *length = is_stretched
                          ? lt_build_norm(c, lt_build_broadcast(c, a, products), 2, 1U << axis)
                          : lt_build_norm(c, a, 2, 1U << own);
    lt_term *slope = LT_APPLY(c, SUBTRACT, length, lt_build_detach(c, length));
    lt_term *raised = LT_APPLY(c, ADD, slope, least);
    return LT_APPLY(c, WHERE, LT_APPLY(c, LESS, length, least), raised, length);
}

static lt_term *build_cosine_similarity(lt_builder *c) {
    lt_term *sides[] = {c->first, lt_tensor_argument(c, 1)};
    lt_term *products = LT_APPLY(c, MULTIPLY, sides[0], sides[1]);
    const int axis = lt_axis_argument(c, 2, -1, products->shape.rank);
    lt_term *least = lt_tensor_argument_or(c, 3, 1e-8);
    lt_term *cosine = lt_build_reduce(c, LT_SUM, products, 1U << axis);
    for (int i = 0; c->code == LT_OK && i < LT_COUNT(sides); i++)
        cosine = LT_APPLY(c, DIVIDE, cosine, length_for_cosine(c, sides[i], products, axis, least));
    return lt_build_select(c, cosine, axis, 0);
}

const lt_builtin lt_norm_functions[] = {
    {"rms_norm", build_rms_norm, 1, {"a", "gain", "eps", "form", "precision"}},
    {"layer_norm", build_layer_norm, 1, {"a", "normalized_shape", "weight", "bias", "eps"}},
    {"normalize", build_normalize, 1, {"a", "p", "dim", "eps"}},
    {"cosine_similarity", build_cosine_similarity, 2, {"a", "b", "dim", "eps"}},
    {0},
};
