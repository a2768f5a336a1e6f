// Reads a stored tensor's elements, whatever their layout.
#include "base/util.h"
#include "files/file.h"
#include "files/formats.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are read as little-endian");

lt_code lt_read_file_bytes(const lt_tensor_file *file, int64_t offset, int64_t bytes, void *to,
                           lt_error *err) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(file->fd, (char *)to + done, (size_t)(bytes - done), offset + done);
        if (got == 0)
            return lt_fail_truncated(file, offset + done, offset + bytes, err);
        if (got < 0 && errno != EINTR)
            return lt_file_failure(file->path, err);
        done += lt_max(got, 0);
    }
    return LT_OK;
}

static void copy_strided(char *to, const char *from, int64_t count, int64_t stride, int width) {
    // Constant sizes make each copy one instruction.
    for (int64_t i = 0; i < count; i++) {
        if (width == 4)
            memcpy(to + 4 * i, from + 4 * (i * stride), 4);
        else if (width == 2)
            memcpy(to + 2 * i, from + 2 * (i * stride), 2);
        else
            memcpy(to + width * i, from + width * (i * stride), (size_t)width);
    }
}

static void gather(const lt_stored_tensor *tensor, const char *data, int64_t first, int64_t end,
                   char *to) {
    const lt_strided_layout *layout = tensor->strided;
    const int last = layout->rank - 1, width = tensor->element_bytes;
    while (first < end) {
        int64_t offset = 0, rest = first;
        for (int axis = last; axis >= 0; rest /= layout->shape[axis--])
            offset += rest % layout->shape[axis] * layout->strides[axis];
        const int64_t run = lt_min(end - first, layout->shape[last] - first % layout->shape[last]);
        copy_strided(to, data + offset * width, run, layout->strides[last], width);
        first += run;
        to += run * width;
    }
}

static void reverse_each(char *data, int64_t bytes, int width) {
    for (char *element = data; element < data + bytes; element += width) {
        for (int i = 0; i < width / 2; i++) {
            const char low = element[i];
            element[i] = element[width - 1 - i];
            element[width - 1 - i] = low;
        }
    }
}

lt_code lt_tensor_file_read(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                            int64_t first, int64_t bytes, void *to, lt_error *err) {
    const int width = tensor->strided || tensor->big_endian ? tensor->element_bytes : 1;
    if (first < 0 || bytes < 0 || bytes > tensor->bytes - first || first % width || bytes % width)
        return lt_fail(err, LT_OUT_OF_RANGE, "%s: a read does not fit tensor '%s'", file->path,
                       tensor->name);
    if (bytes == 0)
        return LT_OK;
    if (tensor->strided) {
        if (!tensor->memory) // To touch a mapping past its file's new end would end the process.
            LT_TRY(lt_tensor_file_check_unchanged(file, err));
        gather(tensor, (tensor->memory ? tensor->memory : file->mapping) + tensor->offset,
               first / width, (first + bytes) / width, to);
    } else if (tensor->memory) {
        memcpy(to, tensor->memory + tensor->offset + first, (size_t)bytes);
    } else {
        LT_TRY(lt_read_file_bytes(file, tensor->offset + first, bytes, to, err));
    }
    if (tensor->big_endian)
        reverse_each(to, bytes, width);
    return LT_OK;
}

lt_dtype lt_operand_dtype(const lt_stored_tensor *tensor) {
    if (strcmp(tensor->type, "F64") == 0 || strcmp(tensor->type, "BOOL") == 0)
        return LT_F32;
    return tensor->type[0] == 'I' || tensor->type[0] == 'U' ? LT_I32 : tensor->dtype;
}

static double number_at(const lt_stored_tensor *tensor, const char *element) {
    uint64_t bits = 0;
    memcpy(&bits, element, (size_t)tensor->element_bytes);
    const int unused = 64 - 8 * tensor->element_bytes;
    double real;
    memcpy(&real, &bits, sizeof real);
    switch (tensor->type[0]) {
    case 'F':
        return real;
    case 'I':
        return (double)((int64_t)(bits << unused) >> unused);
    case 'U':
        return (double)bits;
    default:
        return bits != 0;
    }
}

static bool narrow(double number, lt_dtype dtype, char *to) {
    // The bound is the least number that rounds to infinity in float32.
    if (dtype == LT_F32 ? isfinite(number) && fabs(number) >= 0x1.ffffffp127
                        : number < INT32_MIN || number > INT32_MAX)
        return false;
    const uint32_t bits =
        dtype == LT_F32 ? lt_float_bits((float)number) : (uint32_t)(int32_t)number;
    memcpy(to, &bits, sizeof bits);
    return true;
}

lt_code lt_tensor_file_read_operand(const lt_tensor_file *file, const lt_stored_tensor *tensor,
                                    void *to, lt_error *err) {
    const lt_dtype dtype = lt_operand_dtype(tensor);
    if (dtype == LT_NO_DTYPE)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s: tensor '%s' is %s; save it as float32",
                       file->path, tensor->name, tensor->type);
    if (dtype == tensor->dtype)
        return lt_tensor_file_read(file, tensor, 0, tensor->bytes, to, err);
    char stored[1 << 15];
    int64_t index = 0;
    for (int64_t done = 0; done < tensor->bytes; done += sizeof stored) {
        const int64_t bytes = lt_min(tensor->bytes - done, sizeof stored);
        LT_TRY(lt_tensor_file_read(file, tensor, done, bytes, stored, err));
        for (int64_t at = 0; at < bytes; at += tensor->element_bytes, index++) {
            const double number = number_at(tensor, stored + at);
            if (!narrow(number, dtype, (char *)to + index * lt_dtype_bytes(dtype)))
                return lt_fail(err, LT_INVALID_ARGUMENT,
                               "%s: tensor '%s': element %" PRId64 " is %.10g, too large for %s",
                               file->path, tensor->name, index, number, lt_dtype_name(dtype));
        }
    }
    return LT_OK;
}
