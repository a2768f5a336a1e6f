// Every 16-bit code, against IEEE 754's definition, and every boundary between two of them.
#include "base/dtype.h"

#include <criterion/criterion.h>
#include <math.h>

typedef struct {
    int fraction_bits, bias;
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
} format;

// Infinity's code gives the power of two that would follow the largest finite number.
static double magnitude(const format *f, int code) {
    int exponent = code >> f->fraction_bits, fraction = code & ((1 << f->fraction_bits) - 1);
    return ldexp(exponent ? fraction + (1 << f->fraction_bits) : fraction,
                 (exponent ? exponent : 1) - f->bias - f->fraction_bits);
}

static bool rounds_to(const format *f, float value, int code) {
    return f->narrow(value) == code && f->narrow(-value) == (code | 0x8000);
}

static bool is_right(const format *f, int code, int infinity) {
    float value = f->widen((uint16_t)code), negative = f->widen((uint16_t)(code | 0x8000));
    if (code > infinity)
        return isnan(value) && isnan(negative) && isnan(f->widen(f->narrow(value)));
    if (value != (code == infinity ? INFINITY : magnitude(f, code)) || negative != -value ||
        !signbit(negative) || !rounds_to(f, value, code))
        return false;
    if (code == infinity)
        return rounds_to(f, 0x1.fffffep127F, code);
    float tie = (float)((magnitude(f, code) + magnitude(f, code + 1)) / 2);
    return rounds_to(f, nextafterf(tie, 0), code) && rounds_to(f, tie, code + (code & 1)) &&
           rounds_to(f, nextafterf(tie, INFINITY), code + 1);
}

static void check_format(format f) {
    int code = 0;
    while (code < 0x8000 && is_right(&f, code, (2 * f.bias + 1) << f.fraction_bits))
        code++;
    cr_expect_eq(code, 0x8000, "code %#x is wrong", code);
    // NaNs whose payloads would be cut off, or would carry.
    cr_expect(isnan(f.widen(f.narrow(lt_bits_float(0x7f800001)))));
    cr_expect(isnan(f.widen(f.narrow(lt_bits_float(0xffffffff)))));
    cr_expect(rounds_to(&f, 0x1p-149F, 0));
}

Test(dtype, float16) {
    check_format((format){10, 15, lt_f16_to_float, lt_float_to_f16});
}

Test(dtype, bfloat16) {
    check_format((format){7, 127, lt_bf16_to_float, lt_float_to_bf16});
}
