// The reference's memory, and how its kernels reach an element.
#include "cpu/reference/backend.h"
#include "cpu/reference/reference.h"

#include <stdlib.h>
#include <sys/sysinfo.h>

// The element's offset in its buffer, were that row-major.
static int64_t place_of(const lt_tensor *tensor, int64_t index) {
    int64_t place = tensor->offset;
    for (int axis = tensor->rank - 1; axis > 0; axis--) {
        place += index % tensor->shape[axis] * tensor->strides[axis];
        index /= tensor->shape[axis];
    }
    return place + index * tensor->strides[0];
}

void *lt_reference_address(const lt_tensor *tensor, int64_t index) {
    int64_t place = place_of(tensor, index);
    const lt_buffer *buffer = tensor->buffer;
    if (lt_is_packed(tensor))
        place =
            place % buffer->packed_columns * buffer->packed_rows + place / buffer->packed_columns;
    return (char *)buffer->data + place * lt_dtype_bytes(tensor->dtype);
}

// A checkpoint's elements need not be aligned.
static double load(const void *from, lt_dtype dtype) {
    union {
        float real;
        int32_t integer;
        uint16_t half;
        uint8_t byte;
    } element;
    memcpy(&element, from, (size_t)lt_dtype_bytes(dtype));
    switch (dtype) {
    case LT_F32:
        return element.real;
    case LT_F16:
        return lt_f16_to_float(element.half);
    case LT_BF16:
        return lt_bf16_to_float(element.half);
    case LT_I32:
        return element.integer;
    default:
        return element.byte;
    }
}

static void store(void *to, lt_dtype dtype, double value) {
    switch (dtype) {
    case LT_F32:
        *(float *)to = (float)value;
        break;
    case LT_F16:
        *(uint16_t *)to = lt_float_to_f16((float)value);
        break;
    case LT_BF16:
        *(uint16_t *)to = lt_float_to_bf16((float)value);
        break;
    case LT_I32:
        *(int32_t *)to = isnan(value) ? 0 : (int32_t)fmax(INT32_MIN, fmin(value, INT32_MAX));
        break;
    default:
        *(uint8_t *)to = (uint8_t)value;
    }
}

double lt_reference_get(const lt_tensor *tensor, int64_t index) {
    if (lt_format_of(tensor) == LT_UNSCALED)
        return load(lt_reference_address(tensor, index), tensor->dtype);
    const lt_buffer *matrix = tensor->buffer;
    const int64_t place = place_of(tensor, index), columns = matrix->packed_columns;
    return lt_scaled_element(&matrix->scaled, matrix->data, place / columns, place % columns);
}

void lt_reference_set(const lt_tensor *tensor, int64_t index, double value) {
    store(lt_reference_address(tensor, index), tensor->dtype, value);
}

double lt_reference_round(lt_dtype dtype, double value) {
    switch (dtype) {
    case LT_F16:
        return lt_f16_to_float(lt_float_to_f16((float)value));
    case LT_BF16:
        return lt_bf16_to_float(lt_float_to_bf16((float)value));
    default:
        return (float)value;
    }
}

static void *allocate(lt_backend *backend, int64_t bytes) {
    (void)backend;
    void *data;
    return posix_memalign(&data, 64, (size_t)lt_max(bytes, 1)) == 0 ? data : NULL;
}

static void free_memory(lt_backend *backend, void *data, int64_t bytes) {
    (void)backend, (void)bytes;
    free(data);
}

static int64_t free_bytes(lt_backend *backend) {
    (void)backend;
    struct sysinfo machine;
    return sysinfo(&machine) == 0 ? (int64_t)machine.freeram * machine.mem_unit : 0;
}

static int64_t packed_bytes(lt_backend *backend, lt_dtype dtype, int64_t rows, int64_t columns) {
    (void)backend;
    return lt_times(lt_times(rows, columns), lt_dtype_bytes(dtype));
}

static lt_code pack(lt_backend *backend, const lt_tensor *matrix, const lt_host_matrix *part,
                    lt_error *err) {
    (void)backend, (void)err;
    for (int64_t row = 0; row < part->rows; row++)
        for (int64_t column = 0; column < part->columns; column++) {
            int64_t from = row * part->row_stride + column * part->column_stride;
            lt_reference_set(
                matrix, (part->to_row + row) * matrix->shape[1] + part->to_column + column,
                load((const char *)part->data + from * lt_dtype_bytes(part->dtype), part->dtype));
        }
    return LT_OK;
}

static lt_code transfer(lt_backend *backend, void *to, const void *from, int64_t bytes,
                        lt_error *err) {
    (void)backend, (void)err;
    if (bytes > 0)
        memcpy(to, from, (size_t)bytes);
    return LT_OK;
}

typedef struct {
    lt_backend base;
    uint64_t fences;
} reference_backend;

static lt_code fence(lt_backend *backend, uint64_t *mark, lt_error *err) {
    (void)err;
    *mark = ++((reference_backend *)backend)->fences;
    return LT_OK;
}

static lt_code wait_for(lt_backend *backend, uint64_t mark, lt_error *err) {
    (void)backend, (void)mark, (void)err;
    return LT_OK;
}

static void close_backend(lt_backend *backend) {
    free(backend);
}

#define KERNEL_ENTRY(constant, name) lt_reference_##constant,

lt_code lt_reference_open(lt_backend **backend, lt_error *err) {
    reference_backend *reference = calloc(1, sizeof *reference);
    if (!reference)
        return lt_fail_memory(err);
    reference->base = (lt_backend){
        .device = "cpu",
        .detail = "reference",
        .host_memory = true,
        .cache_dtype = LT_F32,
        .kernels = {LT_KERNELS(KERNEL_ENTRY)},
        .allocate = allocate,
        .free = free_memory,
        .free_bytes = free_bytes,
        .packed_bytes = packed_bytes,
        .pack = pack,
        .scaled_panel_rows = 1,
        .upload = transfer,
        .download = transfer,
        .fence = fence,
        .wait = wait_for,
        .close = close_backend,
    };
    *backend = &reference->base;
    return LT_OK;
}
