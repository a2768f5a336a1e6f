// Every back end owes the codec's bytes exactly: each step is one correctly rounded operation.
#include "check/trial.h"

#include "base/encoded.h"

#include <float.h>

typedef enum {
    NOISE,    // whose size changes from block to block
    TIES,     // halfway between codes, under scales that are powers of two
    SPECIALS, // infinities, NaN, zeros and the ends of float32's range
} flavour;

typedef struct {
    lt_layout layout;
    int64_t rows, columns;
    flavour kind;
} quantise_setup;

static double tie(lt_trial *trial, lt_element_type type, int64_t column) {
    const bool wide = type == LT_E4M3;
    if (column % 16 == 0)
        return wide ? LT_E4M3_MAX : LT_E2M1_MAX;
    const uint8_t below = (uint8_t)lt_trial_pick(trial, wide ? 0x7e : 7), above = below + 1;
    const double middle = (lt_decode(type, &below, 0) + lt_decode(type, &above, 0)) / 2;
    return lt_trial_pick(trial, 2) ? middle : -middle;
}

static double *values_for(lt_trial *trial, const quantise_setup *s, lt_element_type type) {
    static const double specials[] = {NAN, INFINITY, -INFINITY, -0.0, FLT_MAX, -FLT_MAX, 0x1p-149};
    static const int row_exponents[] = {0, -140, -200, -120, 120};
    double *values = lt_trial_noise(trial, s->rows * s->columns, 1, LT_F32);
    for (int64_t i = 0; i < s->rows * s->columns; i++) {
        const int64_t row = i / s->columns, column = i % s->columns;
        if (s->kind == NOISE)
            values[i] = ldexp(values[i], (int)((row + column / 16 * 7) % 24) - 12);
        else if (s->kind == TIES)
            values[i] = tie(trial, type, column);
        else if (row >= LT_COUNT(row_exponents) && lt_trial_pick(trial, 24) == 0)
            values[i] = specials[lt_trial_pick(trial, LT_COUNT(specials))];
        else
            values[i] = ldexp(values[i], row_exponents[row % LT_COUNT(row_exponents)]);
    }
    return values;
}

static void quantise(lt_trial *trial, const void *setup) {
    const quantise_setup *s = setup;
    trial->faults = s->kind == SPECIALS ? LT_FAULT_NOT_FINITE : 0;
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++) {
        const lt_format_traits traits = lt_traits_of(format);
        lt_tensor x = lt_trial_tensor(trial, values_for(trial, s, traits.element), LT_F32,
                                      s->layout, LT_SHAPE(s->rows, s->columns));
        lt_tensor bytes = lt_trial_blank(
            trial, LT_BYTE, LT_PADDED, LT_SHAPE(s->rows, lt_encoded_row_bytes(format, s->columns)));
        lt_run(&trial->ctx,
               &(lt_call){LT_OP_QUANTISE, {x}, {bytes}, &(lt_quantise_attributes){format}});
        lt_trial_expect(trial, traits.name, bytes, LT_EXACT);
    }
}

const lt_op_case lt_quantise_cases[] = {
    LT_QUICK_CASE("quantise/ragged", quantise, LT_PADDED, 2, 135),
    LT_CASE("quantise/whole blocks", quantise, LT_DENSE, 3, 256),
    LT_CASE("quantise/one column", quantise, LT_DENSE, 3, 1),
    LT_CASE("quantise/long rows", quantise, LT_SPACED, 2, 1190),
    LT_CASE("quantise/transposed", quantise, LT_TRANSPOSED, 3, 18),
    LT_CASE("quantise/ties", quantise, LT_DENSE, 4, 250, TIES),
    LT_CASE("quantise/specials", quantise, LT_PADDED, 12, 75, SPECIALS),
    {0},
};
