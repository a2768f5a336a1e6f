// The 8- and 4-bit formats against ml_dtypes and torchao. write_scaled.py says what each tensor is.
#include "base/encoded.h"
#include "base/util.h"
#include "files/safetensors.h"

#include <criterion/criterion.h>
#include <math.h>

enum { COLUMNS = 135, DECODED_ROWS = 4 };

static lt_tensor_file file;
static lt_arena arena;

static void open_file(void) {
    lt_error err;
    cr_assert_eq(
        lt_safetensors_open(LT_SOURCE_DIR "/tests/engine/base/scaled.safetensors", &file, &err),
        LT_OK, "%s", err.message);
}

static void close_file(void) {
    lt_tensor_file_close(&file);
    lt_arena_free(&arena);
}

TestSuite(scaled, .init = open_file, .fini = close_file);

typedef struct {
    const void *data;
    int64_t bytes;
} contents;

static contents stored(const char *group, const char *name) {
    const char *key = lt_arena_printf(&arena, "%s%s", group, name);
    const lt_stored_tensor *tensor = lt_tensor_file_find(&file, key);
    cr_assert(tensor, "there is no %s", key);
    char *data = LT_NEW(&arena, char, tensor->bytes);
    lt_error err;
    cr_assert_eq(lt_tensor_file_read(&file, tensor, 0, tensor->bytes, data, &err), LT_OK);
    return (contents){data, tensor->bytes};
}

static bool same(float a, float b) {
    return lt_float_bits(a) == lt_float_bits(b) || (isnan(a) && isnan(b));
}

static void expect_values(const char *type, float (*widen)(uint8_t), int codes) {
    const contents values = stored(type, ".values");
    cr_assert_eq(values.bytes, 4 * codes);
    for (int code = 0; code < codes; code++)
        cr_expect(same(widen((uint8_t)code), ((const float *)values.data)[code]), "%s code %d",
                  type, code);
}

Test(scaled, every_code) {
    expect_values("e4m3", lt_e4m3_to_float, 256);
    expect_values("e2m1", lt_e2m1_to_float, 16);
    expect_values("e8m0", lt_e8m0_to_float, 256);
}

static void expect_codes(const char *type, uint8_t (*narrow)(float)) {
    const float *probes = stored(type, ".probes").data;
    const contents codes = stored(type, ".codes");
    cr_assert_gt(codes.bytes, 100);
    for (int64_t i = 0; i < codes.bytes; i++)
        cr_expect_eq(narrow(probes[i]), ((const uint8_t *)codes.data)[i], "%a as %s", probes[i],
                     type);
}

Test(scaled, rounding_and_saturation) {
    expect_codes("e4m3", lt_float_to_e4m3);
    expect_codes("e2m1", lt_float_to_e2m1);
}

Test(scaled, powers_of_two_round_up) {
    const float *powers = stored("e8m0", ".values").data;
    cr_expect_eq(lt_float_to_e8m0_up(0), 0);
    for (int code = 0; code < 255; code++) {
        cr_expect_eq(lt_float_to_e8m0_up(nextafterf(powers[code], 0)), code);
        cr_expect_eq(lt_float_to_e8m0_up(powers[code]), code);
        cr_expect_eq(lt_float_to_e8m0_up(nextafterf(powers[code], INFINITY)),
                     lt_min(code + 1, 254));
    }
}

Test(scaled, the_swizzle) {
    const contents order = stored("swizzle", "");
    cr_assert_eq(order.bytes, 4 * lt_swizzled_count(130, 5));
    for (int i = 0; i < 130 * 5; i++)
        cr_expect_eq(((const int32_t *)order.data)[lt_swizzled_index(i / 5, i % 5, 5)], i + 1);
}

static void expect_case(lt_format format, lt_scale_layout layout) {
    static const char *const layouts[] = {"", "in_rows", "plain", "swizzled"};
    const char *name = lt_arena_printf(&arena, "%s.%s", lt_traits_of(format).name, layouts[layout]);
    const lt_encoding how = {format, layout, *(const int32_t *)stored(name, ".rows").data, COLUMNS};
    const contents want = stored(name, ".data");
    cr_assert_eq(lt_encoded_bytes(&how), want.bytes, "%s", name);
    uint8_t *data = memset(LT_NEW(&arena, uint8_t, want.bytes), 0xff, (size_t)want.bytes);
    lt_encode_tensor(&how, stored("x", "").data, data);
    for (int64_t i = 0; i < want.bytes; i++)
        cr_assert_eq(data[i], ((const uint8_t *)want.data)[i], "%s: byte %d", name, (int)i);

    lt_error err;
    cr_expect_eq(lt_encoded_check(&how, want.data, &err), LT_OK, "%s", err.message);
    float values[DECODED_ROWS * COLUMNS];
    for (int at = 0; at < LT_COUNT(values); at += 45) // from the middles of blocks and bytes
        lt_decode_elements(&how, want.data, (how.rows - DECODED_ROWS) * COLUMNS + at, 45,
                           values + at);
    const float *decoded = stored(name, ".values").data;
    for (int i = 0; i < LT_COUNT(values); i++)
        cr_assert(same(values[i], decoded[i]), "%s: element %d", name, i);
}

Test(scaled, every_format_in_every_layout) {
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++) {
        cr_expect_eq(lt_format_named(lt_traits_of(format).name), format);
        expect_case(format, LT_SCALES_IN_ROWS);
        expect_case(format, LT_SCALES_PLAIN);
        if (lt_traits_of(format).scale != LT_SCALE_F32)
            expect_case(format, LT_SCALES_SWIZZLED);
    }
}

static float *round_trip(lt_format format, const float *row, lt_code *checked) {
    const lt_encoding how = {format, LT_SCALES_IN_ROWS, 1, COLUMNS};
    uint8_t *data = LT_NEW(&arena, uint8_t, lt_encoded_bytes(&how));
    float *back = LT_NEW(&arena, float, COLUMNS);
    lt_encode_tensor(&how, row, data);
    lt_decode_elements(&how, data, 0, COLUMNS, back);
    lt_error err;
    *checked = lt_encoded_check(&how, data, &err);
    return back;
}

Test(scaled, what_is_not_finite_is_nan_and_moves_nothing_else) {
    const float specials[] = {NAN, INFINITY, -INFINITY};
    float *row = (float *)stored("x", "").data;
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++) {
        const lt_format_traits traits = lt_traits_of(format);
        const int spoilt = traits.element == LT_E4M3 ? 1 : traits.block_columns;
        lt_code checked;
        row[50] = 0;
        const float *without = round_trip(format, row, &checked);
        for (int s = 0; s < LT_COUNT(specials); s++) {
            row[50] = specials[s];
            const float *with = round_trip(format, row, &checked);
            cr_expect_eq(checked, LT_INVALID_ARGUMENT);
            for (int i = 0; i < COLUMNS; i++)
                cr_assert(same(with[i], i / spoilt == 50 / spoilt ? NAN : without[i]),
                          "%s: element %d", traits.name, i);
        }
    }
}

// Half the widest gap between codes, which lies just above 256 of 448, or above 4 of 6.
Test(scaled, rows_of_any_size_stay_within_the_stated_error) {
    const float *x = stored("x", "").data;
    for (lt_format format = LT_UNSCALED + 1; format < LT_FORMAT_COUNT; format++)
        for (int exponent = -90; exponent <= 85; exponent += 5) {
            float row[COLUMNS];
            for (int i = 0; i < COLUMNS; i++)
                row[i] = ldexpf(x[(exponent + 90) / 5 * COLUMNS + i], exponent);
            lt_code checked;
            const float *back = round_trip(format, row, &checked);
            const float share = lt_traits_of(format).element == LT_E4M3 ? 1 / 16.0F : 1 / 4.0F;
            cr_expect_eq(checked, LT_OK);
            for (int i = 0; i < COLUMNS; i++)
                cr_assert_leq(fabsf(back[i] - row[i]), share * lt_largest_of(row, COLUMNS));
        }
}
