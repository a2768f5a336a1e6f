// The checks that shape rules and lt_run share.
#include "ops/schemas.h"

static const int64_t most_elements = (int64_t)1 << 58;

lt_code lt_check_rank(const lt_tensor *tensor, int rank, const char *what, lt_error *err) {
    if (tensor->rank == rank)
        return LT_OK;
    return lt_refuse(err, "%s must have %d %s, not the shape %s", what, rank,
                     rank == 1 ? "axis" : "axes", LT_TEXT(tensor));
}

lt_code lt_check_shape(const lt_tensor *tensor, int rank, const int64_t *shape, const char *what,
                       lt_error *err) {
    if (tensor->rank == rank && memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) == 0)
        return LT_OK;
    lt_tensor wanted = lt_view(NULL, LT_F32, rank, shape);
    return lt_refuse(err, "%s must have the shape %s, not %s", what, LT_TEXT(&wanted),
                     LT_TEXT(tensor));
}

lt_code lt_check_axis(const lt_tensor *tensor, int axis, lt_error *err) {
    if (tensor->rank == 0)
        return lt_refuse(err, "a scalar, of shape [], has no axis to work along");
    if (axis < 0 || axis >= tensor->rank)
        return lt_refuse(err, "the shape %s has no axis %d", LT_TEXT(tensor), axis);
    return LT_OK;
}

lt_code lt_check_int32(const lt_tensor *tensor, const char *what, lt_error *err) {
    if (tensor->dtype == LT_I32)
        return LT_OK;
    return lt_refuse(err, "%s must be int32, not %s", what, lt_dtype_name(tensor->dtype));
}

lt_code lt_check_table(const lt_tensor *tensor, int64_t count, size_t item_bytes, size_t alignment,
                       const char *what, lt_error *err) {
    int64_t bytes = lt_elements(tensor), each = (int64_t)item_bytes;
    if (tensor->dtype != LT_BYTE || bytes % each != 0 || tensor->offset % (int64_t)alignment != 0)
        return lt_refuse(err, "%s must be a byte tensor of aligned %zu-byte entries", what,
                         item_bytes);
    if (count >= 0 && bytes / each != count)
        return lt_refuse(err, "%s has %" PRId64 " entries for %" PRId64 " rows", what, bytes / each,
                         count);
    return LT_OK;
}

lt_code lt_check_size(int rank, const int64_t *shape, lt_error *err) {
    if (rank < 0 || rank > LT_MAX_RANK)
        return lt_refuse(err, "a shape has at most %d axes, not %d", LT_MAX_RANK, rank);
    int64_t count = 1;
    bool negative = false;
    for (int axis = 0; axis < rank; axis++) {
        negative |= shape[axis] < 0;
        count = lt_times(count, lt_max(shape[axis], 1));
    }
    if (!negative && count <= most_elements)
        return LT_OK;
    lt_tensor tensor = lt_view(NULL, LT_F32, rank, shape);
    if (negative)
        return lt_refuse(err, "the shape %s has a negative size", LT_TEXT(&tensor));
    return lt_fail(err, LT_RESOURCE_EXHAUSTED, "the shape %s is past any limit on memory",
                   LT_TEXT(&tensor));
}

lt_code lt_check_view(const lt_tensor *tensor, lt_reach *reach, lt_error *err) {
    *reach = (lt_reach){0};
    LT_TRY(lt_check_size(tensor->rank, tensor->shape, err));
    const lt_buffer *buffer = tensor->buffer;
    if (!buffer)
        return LT_OK;
    int64_t low = tensor->offset, high = tensor->offset, span, end;
    bool overflow = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 0)
            return LT_OK;
        overflow |= __builtin_mul_overflow(tensor->shape[axis] - 1, tensor->strides[axis], &span);
        int64_t *side = span < 0 ? &low : &high;
        overflow |= __builtin_add_overflow(*side, span, side);
    }
    bool packed = buffer->packed_rows > 0;
    int64_t unit = packed ? 1 : lt_dtype_bytes(tensor->dtype);
    int64_t room = packed ? buffer->packed_rows * buffer->packed_columns : buffer->bytes;
    if (overflow || low < 0 || __builtin_mul_overflow(high, unit, &end) || end > room - unit)
        return lt_refuse(err,
                         "a view of shape %s at offset %" PRId64
                         " reaches outside its buffer of %" PRId64 " elements",
                         LT_TEXT(tensor), tensor->offset, room / unit);
    if (!packed)
        *reach = (lt_reach){(uintptr_t)buffer->data + (uintptr_t)(low * unit),
                            (uintptr_t)buffer->data + (uintptr_t)(end + unit)};
    return LT_OK;
}

// The range of bytes that a view touches, leaving out its strides that are multiples of the period.
static lt_reach reach_within(const lt_tensor *tensor, int64_t period) {
    int64_t unit = lt_dtype_bytes(tensor->dtype);
    lt_reach reach = {(uintptr_t)lt_data(tensor), (uintptr_t)lt_data(tensor) + (uintptr_t)unit};
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1 || tensor->strides[axis] * unit % period == 0)
            continue;
        int64_t span = (tensor->shape[axis] - 1) * tensor->strides[axis] * unit;
        *(span < 0 ? &reach.first : &reach.end) += (uintptr_t)span;
    }
    return reach;
}

// Views that interleave, as queries and keys do in a fused projection, keep to different parts of
// each period of one of their strides.
static bool keep_apart(const lt_tensor *a, const lt_tensor *b) {
    for (int axis = 0; axis < a->rank; axis++) {
        if (a->shape[axis] == 1 || a->strides[axis] == 0)
            continue;
        int64_t period = imaxabs(a->strides[axis]) * lt_dtype_bytes(a->dtype);
        lt_reach first = reach_within(a, period), second = reach_within(b, period);
        int64_t gap = ((int64_t)(second.first - first.first) % period + period) % period;
        if (gap >= (int64_t)(first.end - first.first) &&
            gap + (int64_t)(second.end - second.first) <= period)
            return true;
    }
    return false;
}

bool lt_may_overlap(const lt_tensor *a, const lt_tensor *b) {
    return !keep_apart(a, b) && !keep_apart(b, a);
}
