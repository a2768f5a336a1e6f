#include "cli/formats/operand.h"

#include "cli/formats/output.h"
#include "cli/formats/safetensors.h"
#include "cli/formats/stack.h"
#include "cli/formats/text.h"
#include "files/file.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { KEYS_SHOWN = 6 };

// Appends the numbers under `json`, which is at depth `axis`, as doubles.
static bool flatten(const json_t *json, const cli_array *array, size_t axis, cli_buffer *numbers,
                    bool *integers) {
    if (axis == array->rank) {
        *integers &= json_is_integer(json);
        cli_buffer_add(numbers, &(double){json_number_value(json)}, sizeof(double));
        return json_is_number(json);
    }
    bool regular = json_is_array(json) && (int64_t)json_array_size(json) == array->shape[axis];
    for (size_t i = 0; regular && i < json_array_size(json); i++)
        regular = flatten(json_array_get(json, i), array, axis + 1, numbers, integers);
    return regular;
}

lt_code cli_array_from_json(const json_t *json, cli_array *array, lt_error *err) {
    *array = (cli_array){0};
    for (const json_t *inner = json; json_is_array(inner) && array->rank < CLI_ARRAY_RANK - 2;
         inner = json_array_get(inner, 0))
        array->shape[array->rank++] = (int64_t)json_array_size(inner);
    cli_buffer buffer = {0};
    bool integers = true, regular = flatten(json, array, 0, &buffer, &integers);
    char *numbers = cli_buffer_keep(&buffer);
    if (!regular)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "it is not a number, or nested lists of numbers of equal lengths");
    array->dtype = integers ? LAYERTAP_INT32 : LAYERTAP_FLOAT32;
    char *data = CLI_MAKE(char, cli_array_bytes(array));
    array->data = data;
    for (int64_t i = 0; i < cli_array_count(array); i++) {
        double number;
        memcpy(&number, numbers + i * sizeof number, sizeof number);
        // The bound is the least number that rounds to infinity in float32.
        if (integers ? number < INT32_MIN || number > INT32_MAX : fabs(number) >= 0x1.ffffffp127)
            return lt_fail(err, LT_INVALID_ARGUMENT, "element %lld is %.10g, too large for %s",
                           (long long)i, number, layertap_dtype_name(array->dtype));
        if (integers)
            ((int32_t *)data)[i] = (int32_t)number;
        else
            ((float *)data)[i] = (float)number;
    }
    return LT_OK;
}

static lt_code load_json_file(const char *path, cli_array *array, lt_error *err) {
    json_t *json;
    LT_TRY(cli_read_json_file(path, &json, err));
    return cli_array_from_json(json, array, err) ? lt_error_context(err, "%s", path) : LT_OK;
}

static void release_file(void *file) {
    lt_tensor_file_close(file);
}

// The reader of tensors needs to seek, so a pipe's bytes are copied to a file in memory.
static lt_code open_pipe(const char *path, lt_tensor_file *file, lt_error *err) {
    char *data;
    size_t bytes;
    LT_TRY(lt_file_read(path, INT32_MAX, &data, &bytes, err));
    cli_defer(free, data);
    int copy = memfd_create("operand", MFD_CLOEXEC);
    if (copy >= 0 && write(copy, data, bytes) != (ssize_t)bytes) {
        close(copy);
        return lt_fail_memory(err);
    }
    return lt_tensor_file_adopt(copy, path, file, err);
}

static lt_code open_tensors(const char *path, const lt_tensor_file **opened, lt_error *err) {
    lt_tensor_file *file = CLI_MAKE(lt_tensor_file, 1);
    struct stat status;
    bool is_pipe = stat(path, &status) == 0 && S_ISFIFO(status.st_mode);
    LT_TRY((is_pipe ? open_pipe : lt_tensor_file_open)(path, file, err));
    cli_defer(release_file, file);
    cli_note_input(path);
    *opened = file;
    return file->count > 0 ? LT_OK : lt_fail(err, LT_INVALID_ARGUMENT, "%s holds no tensor", path);
}

static bool is_bare(const lt_tensor_file *file) {
    return file->count == 1 && !*file->tensors[0].name;
}

static lt_code no_such_key(const lt_tensor_file *file, const char *key, lt_error *err) {
    if (is_bare(file))
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s is one tensor with no key; drop ':%s'",
                       file->path, key);
    cli_buffer names = {0};
    for (int i = 0; i < file->count && i <= KEYS_SHOWN; i++)
        cli_buffer_format(&names, "%s%s", i ? ", " : "",
                          i < KEYS_SHOWN ? file->tensors[i].name : "...");
    return lt_fail(err, LT_INVALID_ARGUMENT, "%s has no tensor '%s'; write %s:KEY with one of: %s",
                   file->path, key, file->path, cli_buffer_keep(&names));
}

static lt_code load_stored(const char *path, const char *key, const char *name, cli_array *array,
                           lt_error *err) {
    const lt_tensor_file *file;
    LT_TRY(open_tensors(path, &file, err));
    if (!key && file->count == 1)
        return cli_stored_array(file, &file->tensors[0], array, err);
    const lt_stored_tensor *tensor = lt_tensor_file_find(file, key ? key : name);
    if (tensor)
        return cli_stored_array(file, tensor, array, err);
    lt_code code = key ? cli_stack_matches(file, key, array, err) : LT_NOT_FOUND;
    if (code == LT_NOT_FOUND)
        return no_such_key(file, key ? key : name, err);
    return code ? lt_error_context(err, "%s: cannot stack '%s'", path, key) : LT_OK;
}

// Both a path and a key may hold colons, so the key starts where a file's name has ended.
static lt_code load_file(const char *name, const char *source, cli_array *array, lt_error *err) {
    for (const char *colon = source; access(source, F_OK) != 0 && (colon = strchr(colon, ':'));
         colon++) {
        const char *path = cli_substring(source, (size_t)(colon - source));
        struct stat status;
        if (stat(path, &status) == 0 && !S_ISDIR(status.st_mode))
            return load_stored(path, colon + 1, name, array, err);
    }
    return load_stored(source, NULL, name, array, err);
}

static lt_code load(const char *name, const char *source, cli_array *array, lt_error *err) {
    if (cli_has_extension(source, ".json"))
        return load_json_file(source, array, err);
    json_error_t why;
    const json_t *literal = cli_parse_json_text(source, &why);
    if (!literal && source[0] == '[' && access(source, F_OK) != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s", cli_json_fault(&why));
    return literal ? cli_array_from_json(literal, array, err) : load_file(name, source, array, err);
}

// The shell leaves the tilde of "v=~/v.npy" alone.
static const char *expand_home(const char *source) {
    const char *home = getenv("HOME");
    return home && strncmp(source, "~/", 2) == 0 ? CLI_FORMAT("%s%s", home, source + 1) : source;
}

// Reports any fault of the file as a fault of the user's input.
static lt_code blame(const char *name, lt_error *err) {
    err->code = LT_INVALID_ARGUMENT;
    return lt_error_context(err, "operand %s", name);
}

lt_code cli_operand_load(const char *name, const char *source, cli_array *array, lt_error *err) {
    if (load(name, expand_home(source), array, err) != LT_OK)
        return blame(name, err);
    array->name = name;
    return LT_OK;
}

static lt_code has_no_name(const char *spec, lt_error *err) {
    return lt_fail(err, LT_INVALID_ARGUMENT, "--operand %s has no name; write NAME=%s", spec, spec);
}

static lt_code add_every_tensor(const char *path, cli_arrays *operands, lt_error *err) {
    const lt_tensor_file *file;
    if (open_tensors(path, &file, err) != LT_OK)
        return blame("file", err);
    if (is_bare(file))
        return has_no_name(path, err);
    for (int i = 0; i < file->count; i++) {
        if (strcmp(file->tensors[i].type, "not numeric") == 0) // labels beside the numbers
            continue;
        cli_array *array = CLI_APPEND(operands);
        if (cli_stored_array(file, &file->tensors[i], array, err) != LT_OK)
            return blame("file", err);
        for (char *dot; (dot = strchr(array->name, '.'));)
            *dot = '_'; // "encoder.weight" would read as a path
    }
    return LT_OK;
}

// `label` is NAME, or NAME:TYPE.
static lt_code add_named(const char *label, const char *source, cli_array *array, lt_error *err) {
    const char *colon = strchr(label, ':');
    if (!colon)
        return cli_operand_load(label, source, array, err);
    const char *name = cli_trimmed(label, (size_t)(colon - label));
    const layertap_dtype dtype = cli_dtype_named(cli_trimmed(colon + 1, strlen(colon + 1)));
    if (!layertap_dtype_is_scaled(dtype))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "operand %s: the type after its name is one of " CLI_SCALED_TYPES
                       ", not '%s'",
                       name, colon + 1);
    LT_TRY(cli_operand_load(name, source, array, err));
    return array->dtype != dtype && cli_array_quantise(array, dtype, err) ? blame(name, err)
                                                                          : LT_OK;
}

lt_code cli_operands_add(const char *spec, cli_arrays *operands, lt_error *err) {
    size_t length = strcspn(spec, "=/");
    if (spec[length] == '=')
        return add_named(cli_trimmed(spec, length),
                         cli_trimmed(spec + length + 1, strlen(spec + length + 1)),
                         CLI_APPEND(operands), err);
    if (cli_has_extension(spec, ".json") || (strpbrk(spec, ":[") && access(spec, F_OK) != 0))
        return has_no_name(spec, err);
    return add_every_tensor(spec, operands, err);
}
