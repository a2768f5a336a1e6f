#include "trace/compile/arguments.h"

#include <inttypes.h>
#include <string.h>

lt_term *lt_tensor_of(lt_builder *c, const lt_bound *value) {
    lt_term *term = NULL;
    if (c->code == LT_OK)
        c->code = lt_as_term(c->b, value, &term);
    return c->code == LT_OK ? term : &c->placeholder;
}

lt_term *lt_tensor_argument(lt_builder *c, int argument) {
    return lt_tensor_of(c, &c->arguments[argument]);
}

lt_term *lt_tensor_argument_or(lt_builder *c, int argument, double otherwise) {
    return lt_is_given(c, argument) ? lt_tensor_argument(c, argument)
                                    : lt_build_number(c, otherwise);
}

lt_term *lt_indices_argument(lt_builder *c, int argument) {
    lt_term *term = NULL;
    if (c->code == LT_OK)
        c->code = lt_as_indices(c->b, &c->arguments[argument], &term);
    return c->code == LT_OK ? term : &c->placeholder;
}

double lt_number_argument(lt_builder *c, int argument, double otherwise) {
    const lt_bound value = lt_spell_out(c->b, c->arguments[argument]);
    if (value.kind != LT_BOUND_NUMBER && value.kind != LT_BOUND_NONE)
        lt_build_refusal(c, value.at,
                         "%s must be a number that is written out, or an integer operand",
                         c->parameters[argument]);
    return value.kind == LT_BOUND_NUMBER ? value.number : otherwise;
}

static int64_t integer_of(lt_builder *c, int argument, const lt_bound *value) {
    int64_t integer = 0;
    if (value->kind == LT_BOUND_STRING) // which would be taken for a token
        lt_build_refusal(c, value->at, "%s must be a number", c->parameters[argument]);
    if (c->code == LT_OK)
        c->code = lt_as_integer(c->b, value, c->parameters[argument], &integer);
    return integer;
}

int64_t lt_integer_argument(lt_builder *c, int argument, int64_t otherwise) {
    return lt_is_given(c, argument) ? integer_of(c, argument, &c->arguments[argument]) : otherwise;
}

int lt_integers_argument(lt_builder *c, int argument, int64_t list[LT_MAX_RANK]) {
    const lt_bound *value = &c->arguments[argument];
    const lt_bound *items = value->kind == LT_BOUND_LIST ? value->items : value;
    const int count = value->kind == LT_BOUND_LIST ? value->count : 1;
    if (count > LT_MAX_RANK)
        lt_build_refusal(c, value->at, "a tensor has at most %d axes", LT_MAX_RANK);
    for (int i = 0; c->code == LT_OK && i < count; i++)
        list[i] = integer_of(c, argument, &items[i]);
    return c->code == LT_OK ? count : 0;
}

static int checked_axis(lt_builder *c, int argument, int64_t number, int rank) {
    if (number < -rank || number >= rank)
        lt_build_refusal(c, lt_is_given(c, argument) ? c->arguments[argument].at : c->at,
                         "there is no axis %" PRId64 " among %d", number, rank);
    return c->code != LT_OK ? 0 : (int)(number < 0 ? number + rank : number);
}

int lt_axis_argument(lt_builder *c, int argument, int otherwise, int rank) {
    return checked_axis(c, argument, lt_integer_argument(c, argument, otherwise), rank);
}

unsigned lt_axis_list_argument(lt_builder *c, int argument, int axes[LT_MAX_RANK]) {
    int64_t list[LT_MAX_RANK] = {0};
    const int count = lt_integers_argument(c, argument, list);
    unsigned mask = 0;
    for (int i = 0; i < count; i++) {
        axes[i] = checked_axis(c, argument, list[i], c->first->shape.rank);
        if (mask >> axes[i] & 1)
            lt_build_refusal(c, c->arguments[argument].at, "axis %d is named twice", axes[i]);
        mask |= 1U << axes[i];
    }
    return c->code == LT_OK ? mask : 0;
}

unsigned lt_reduced_axes_argument(lt_builder *c, int argument) {
    if (!lt_is_given(c, argument))
        return lt_all_axes(c->first);
    int axes[LT_MAX_RANK];
    const unsigned mask = lt_axis_list_argument(c, argument, axes);
    if (!mask)
        lt_build_refusal(c, c->arguments[argument].at, "dim is empty; to reduce all, leave it out");
    return mask;
}

lt_term *lt_keepdim_argument(lt_builder *c, int argument, lt_term *reduced, unsigned axes) {
    return lt_integer_argument(c, argument, 0) ? reduced : lt_build_drop(c, reduced, axes);
}

int lt_choice_argument(lt_builder *c, int argument, const char *const words[3]) {
    const lt_bound *value = &c->arguments[argument];
    for (int chosen = 0; chosen < 3 && words[chosen]; chosen++)
        if (!lt_is_given(c, argument) ||
            (value->kind == LT_BOUND_STRING && strcmp(value->text, words[chosen]) == 0))
            return chosen;
    lt_build_refusal(c, value->at, "%s is \"%s\"%s%s%s or \"%s\"", c->parameters[argument],
                     words[0], words[2] ? ", \"" : "", words[2] ? words[1] : "",
                     words[2] ? "\"" : "", words[words[2] ? 2 : 1]);
    return 0;
}
