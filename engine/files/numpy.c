// NumPy's arrays: a .npy file of version 1 to 3, alone or inside a .npz, and the types of all.
#include "base/util.h"
#include "files/formats.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAGIC_BYTES = 6, HEADER_LIMIT = 1 << 14 };

static bool set_type(lt_stored_tensor *array, const char *descr) {
    const bool big_endian = *descr == '>';
    descr += *descr && strchr("<>|=", *descr);
    if (!*descr || !strchr("fiub", *descr) || !descr[1] || !strchr("1248", descr[1]) || descr[2])
        return false;
    char type[8];
    snprintf(type, sizeof type, "%c%d", *descr - 'a' + 'A', 8 * (descr[1] - '0'));
    if (!lt_set_stored_type(array, strcmp(descr, "b1") == 0 ? "BOOL" : type))
        return false;
    array->big_endian = big_endian;
    return true;
}

lt_code lt_add_numpy_array(lt_tensor_file *file, lt_stored_tensor array, const char *descr,
                           bool column_major, lt_extent data, lt_error *err) {
    if (!set_type(&array, descr)) // Labels beside the numbers must not keep those from being read.
        return lt_add_stored_tensor(file, (lt_stored_tensor){array.name, "not numeric", .rank = 1},
                                    NULL, data, err);
    const int64_t needed = lt_times(lt_stored_count(&array), array.element_bytes);
    if (data.bytes != needed)
        return lt_fail(err, LT_DATA_LOSS,
                       "%s: tensor '%s' has %" PRId64 " bytes of data, and its shape needs %" PRId64
                       "; %s",
                       file->path, array.name, data.bytes, needed,
                       data.bytes < needed ? "it was cut short, so copy it again"
                                           : "save one array to a file");
    int64_t strides[LT_STORED_RANK] = {1};
    for (int axis = 1; axis < array.rank; axis++)
        strides[axis] = lt_times(strides[axis - 1], array.shape[axis - 1]);
    return lt_add_stored_tensor(file, array, column_major ? strides : NULL, data, err);
}

static const char *skip_spaces(const char *text) {
    return text + strspn(text, " \t\r\n");
}

// The header is a Python dictionary with three keys. No plain value can spell a key, so searching
// for the key is safe.
static const char *find_value(const char *header, const char *key) {
    const char *found = strstr(header, key);
    if (!found || (found[strlen(key)] != '\'' && found[strlen(key)] != '"'))
        return "";
    found = skip_spaces(found + strlen(key) + 1);
    return *found == ':' ? skip_spaces(found + 1) : "";
}

static bool parse_shape(const char *cursor, lt_stored_tensor *array) {
    if (*cursor != '(')
        return false;
    for (cursor = skip_spaces(cursor + 1); *cursor != ')';) {
        char *end;
        const int64_t length = strtoll(cursor, &end, 10);
        const char *next = skip_spaces(end + (*end == 'L')); // as Python 2 wrote a long
        if (end == cursor || length < 0 || (*next != ',' && *next != ')') ||
            array->rank == LT_STORED_RANK)
            return false;
        array->shape[array->rank++] = length;
        cursor = skip_spaces(next + (*next == ','));
    }
    return true;
}

static lt_code list_array(lt_tensor_file *file, const char *name, const char *header,
                          lt_extent data, lt_error *err) {
    const char *type = find_value(header, "descr"), *order = find_value(header, "fortran_order");
    char descr[8] = ""; // which records, whose type is a list, leave empty
    if (*type == '\'' || *type == '"')
        snprintf(descr, sizeof descr, "%.*s", (int)strcspn(type + 1, "'\""), type + 1);
    else if (*type != '[')
        return lt_fail_tensor(file, name, "has no element type", err);
    const bool column_major = strncmp(order, "True", strlen("True")) == 0;
    if (!column_major && strncmp(order, "False", strlen("False")) != 0)
        return lt_fail_tensor(file, name, "has no axis order", err);
    lt_stored_tensor array = {name};
    if (!parse_shape(find_value(header, "shape"), &array))
        return lt_fail_tensor(file, name, "has no shape of up to 8 axes", err);
    return lt_add_numpy_array(file, array, descr, column_major, data, err);
}

lt_code lt_list_npy(lt_tensor_file *file, const char *name, lt_extent npy, lt_error *err) {
    char start[HEADER_LIMIT] = {0};
    const int64_t known = lt_min(npy.bytes, sizeof start - 1);
    if (npy.memory)
        memcpy(start, npy.memory + npy.offset, (size_t)known);
    else
        LT_TRY(lt_read_file_bytes(file, npy.offset, known, start, err));
    const int version = (unsigned char)start[MAGIC_BYTES];
    if (memcmp(start, "\x93NUMPY", MAGIC_BYTES) != 0 || version < 1 || version > 3)
        return lt_fail_tensor(file, name, "is not in .npy version 1, 2 or 3", err);
    const int length_bytes = version == 1 ? 2 : 4, header_at = MAGIC_BYTES + 2 + length_bytes;
    uint32_t header_bytes = 0;
    memcpy(&header_bytes, start + MAGIC_BYTES + 2, (size_t)length_bytes);
    const int64_t data_at = (int64_t)header_at + header_bytes;
    if (data_at > known)
        return lt_fail_tensor(file, name, "has a header that is cut short or too long", err);
    start[data_at] = '\0';
    return list_array(file, name, start + header_at,
                      (lt_extent){npy.memory, npy.offset + data_at, npy.bytes - data_at}, err);
}
