// The config says only whether a checkpoint can be loaded. The types and shapes of each matrix and
// its scales say which format it has, as `targets` and `ignore` may give each another.
#include "model/load/quantised.h"

#include "base/scaled.h"
#include "base/util.h"
#include "ops/tensor.h"

#include <stdio.h>

enum { NAME_BYTES = 256 };

typedef struct {
    lt_checkpoint *checkpoint;
    lt_source *codes;
    int stem; // the length of its module's name
    lt_error *err;
} finder;

static const lt_source *sibling(const finder *f, const char *parameter) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s.%s", f->stem, f->codes->stored->name, parameter);
    return lt_checkpoint_find(f->checkpoint, name);
}

static lt_code fail_matrix(const finder *f, lt_code code, const char *fault) {
    return lt_fail(f->err, code, "%s: the %s tensor '%s' %s", f->codes->file->path,
                   f->codes->stored->type, f->codes->stored->name, fault);
}

static bool has_type(const lt_source *source, const char *type) {
    return strcmp(source->stored->type, type) == 0;
}

static bool is_one_float(const lt_source *source) {
    return lt_holds_floats(source) &&
           source->stored->bytes == lt_dtype_bytes(source->stored->dtype);
}

static bool are_scales_of(const lt_source *scales, const lt_scaled_matrix *matrix) {
    const lt_scale_type type = lt_traits_of(matrix->format).scale;
    const lt_stored_tensor *stored = scales->stored;
    if (matrix->format == LT_FP8_TENSOR)
        return is_one_float(scales);
    const bool typed = type == LT_SCALE_F32 ? lt_holds_floats(scales)
                       : type == LT_SCALE_E4M3
                           ? has_type(scales, "F8_E4M3")
                           : has_type(scales, "U8") || has_type(scales, "F8_E8M0");
    if (matrix->format == LT_FP8_ROW && stored->rank == 1)
        return typed && stored->shape[0] == matrix->rows;
    return typed && stored->rank == 2 && stored->shape[0] == lt_scale_rows(matrix) &&
           stored->shape[1] == lt_scale_columns(matrix);
}

// A small matrix's scales may fit several formats, which then give the same values.
static lt_code choose_format(const finder *f, lt_element_type element, lt_format stated) {
    const lt_stored_tensor *codes = f->codes->stored, *scales = f->codes->scales->stored;
    lt_scaled_matrix matrix = {stated, .rows = codes->shape[0], .columns = codes->shape[1]};
    for (int next = LT_UNSCALED + 1; next <= LT_FORMAT_COUNT; matrix.format = (lt_format)next++)
        if (matrix.format != LT_UNSCALED && lt_traits_of(matrix.format).element == element &&
            are_scales_of(f->codes->scales, &matrix)) {
            f->codes->format = matrix.format;
            return LT_OK;
        }
    lt_tensor shape = {.rank = (int)lt_min(scales->rank, LT_MAX_RANK)};
    memcpy(shape.shape, scales->shape, sizeof shape.shape);
    char fault[LT_MESSAGE_BYTES / 2];
    snprintf(fault, sizeof fault,
             "has %s scales of shape %s, which fit none of MXFP8, MXFP4, NVFP4, and FP8 by the "
             "tensor, the row or blocks of 128 by 128",
             scales->type, lt_shape_text(&shape).text);
    return fail_matrix(f, LT_UNIMPLEMENTED, fault);
}

// Model Optimizer stores the number to multiply by, and compressed-tensors the one to divide by.
static lt_code read_outer_scale(const finder *f) {
    const lt_source *factor = sibling(f, "weight_scale_2");
    if (factor && is_one_float(factor))
        return lt_read_floats(factor, 0, 1, &f->codes->outer, f->err);
    const lt_source *global = sibling(f, "weight_global_scale");
    if (!global || !is_one_float(global))
        return fail_matrix(f, LT_INVALID_ARGUMENT, "lacks its weight_global_scale, of one float");
    float divisor;
    LT_TRY(lt_read_floats(global, 0, 1, &divisor, f->err));
    f->codes->outer = 1 / divisor;
    return LT_OK;
}

static lt_code list_as_weight(const finder *f) {
    lt_arena *arena = &f->checkpoint->arena;
    if (sibling(f, "weight") && sibling(f, "weight") != f->codes)
        return fail_matrix(f, LT_INVALID_ARGUMENT, "has a weight beside it; keep one of the two");
    const size_t length = (size_t)f->stem + strlen(".weight");
    lt_stored_tensor *listed = lt_arena_copy(arena, f->codes->stored, sizeof *listed);
    void **slot = lt_map_slot(&f->checkpoint->by_name, arena, f->codes->stored->name, length);
    if (!listed || !slot || !(listed->name = lt_arena_copy(arena, listed->name, length)))
        return lt_fail_memory(f->err);
    listed->shape[1] *= 2;
    f->codes->stored = listed;
    *slot = f->codes;
    return LT_OK;
}

static lt_code find_scales_of(const finder *f, bool packed, lt_format stated) {
    const lt_source *scales = sibling(f, "weight_scale");
    // Despite its name, this one too is what the codes are multiplied by.
    f->codes->scales = scales ? scales : sibling(f, "weight_scale_inv");
    packed |= has_type(f->codes, "U8") && sibling(f, "weight_scale_2");
    if (sibling(f, "pre_quant_scale"))
        return fail_matrix(f, LT_UNIMPLEMENTED,
                           "has a pre_quant_scale; use a checkpoint without AWQ or SmoothQuant");
    if (!has_type(f->codes, packed ? "U8" : "F8_E4M3"))
        return !f->codes->scales ? LT_OK
                                 : fail_matrix(f, LT_UNIMPLEMENTED,
                                               "has scales, but is neither FP8 nor packed FP4; use "
                                               "a checkpoint that was saved compressed");
    if (!f->codes->scales)
        return fail_matrix(f, LT_INVALID_ARGUMENT, "lacks its weight_scale or weight_scale_inv");
    if (packed)
        LT_TRY(list_as_weight(f));
    LT_TRY(choose_format(f, packed ? LT_E2M1 : LT_E4M3, stated));
    return f->codes->format == LT_NVFP4 ? read_outer_scale(f) : LT_OK;
}

// gpt-oss stores its experts as NAME_blocks, [experts, out, blocks, 16 bytes], beside NAME_scales.
// They are listed as NAME, [experts, out, in].
static lt_code list_blocks(const finder *f) {
    const lt_stored_tensor *blocks = f->codes->stored;
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%.*s_scales", f->stem, blocks->name);
    const lt_source *scales = lt_checkpoint_find(f->checkpoint, name);
    const int64_t width = lt_traits_of(LT_MXFP4).block_columns;
    if (!has_type(f->codes, "U8") || blocks->rank != 4 || blocks->shape[3] != width / 2)
        return fail_matrix(f, LT_INVALID_ARGUMENT, "must be U8 [experts, out, blocks, 16]");
    if (!scales || !has_type(scales, "U8") || scales->stored->rank != 3 ||
        memcmp(scales->stored->shape, blocks->shape, 3 * sizeof *blocks->shape) != 0)
        return fail_matrix(f, LT_INVALID_ARGUMENT, "lacks its U8 scales, one for each block");

    lt_arena *arena = &f->checkpoint->arena;
    lt_stored_tensor *listed = lt_arena_copy(arena, blocks, sizeof *listed);
    void **slot = lt_map_slot(&f->checkpoint->by_name, arena, blocks->name, (size_t)f->stem);
    if (!listed || !slot)
        return lt_fail_memory(f->err);
    if (*slot)
        return fail_matrix(f, LT_INVALID_ARGUMENT, "has a weight beside it; keep one of the two");
    listed->rank = 3;
    listed->shape[2] *= width;
    f->codes->stored = listed;
    f->codes->scales = scales;
    f->codes->format = LT_MXFP4;
    *slot = f->codes;
    return LT_OK;
}

lt_code lt_find_scales(lt_checkpoint *checkpoint, lt_format stated, lt_error *err) {
    for (int i = 0; i < checkpoint->source_count; i++) {
        lt_source *source = &checkpoint->sources[i];
        const char *name = source->stored->name, *dot = strrchr(name, '.');
        const char *suffix = strrchr(name, '_');
        if (stated == LT_MXFP4 && suffix && strcmp(suffix, "_blocks") == 0)
            LT_TRY(list_blocks(&(finder){checkpoint, source, (int)(suffix - name), err}));
        if (!dot || source->stored->rank != 2)
            continue;
        const bool packed = strcmp(dot, ".weight_packed") == 0;
        if (packed || strcmp(dot, ".weight") == 0)
            LT_TRY(find_scales_of(&(finder){checkpoint, source, (int)(dot - name), err}, packed,
                                  stated));
    }
    return LT_OK;
}
