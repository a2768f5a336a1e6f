// Finds the tensors in a pickle: PyTorch's, whose storages lie beside it, and NumPy's arrays.
#include "base/util.h"
#include "files/formats.h"
#include "files/pickle.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    VALUES_LIMIT = 1 << 30, // bytes of memory for a pickle's values
    TENSOR_LIMIT = 1 << 20,
    VISIT_LIMIT = 1 << 24, // a value that is shared is visited by each of its names
    DEPTH_LIMIT = 64,
    NAME_BYTES = 1024,
};

typedef enum {
    PLAIN,           // makes no tensor
    MAPPING,         // a dict
    ELEMENT,         // a storage's class, or a dtype
    TENSOR,          // (storage, offset, shape, strides, requires_grad, hooks, metadata)
    TENSOR_V3,       // the same, with a dtype before the metadata
    PARAMETER,       // (tensor, ...)
    WITH_ATTRIBUTES, // (constructor, class, its arguments, attributes)
    ARRAY,           // its state is (version, shape, dtype, column_major, data)
    ARRAY_OF_BUFFER, // (data, dtype, shape, order)
    ARRAY_TYPE,      // ("f4", ...), with the state (version, "<", ...)
    LATIN1,          // (text, "latin1"), which is how protocol 2 spells bytes
} role;

// Every global name that a pickle is allowed to use.
static const struct {
    const char *name;
    role role;
    const char *type;
} globals[] = {
    {"torch._utils._rebuild_tensor", TENSOR},
    {"torch._utils._rebuild_tensor_v2", TENSOR},
    {"torch._utils._rebuild_tensor_v3", TENSOR_V3},
    {"torch._utils._rebuild_parameter", PARAMETER},
    {"torch._utils._rebuild_parameter_with_state", PARAMETER},
    {"torch._tensor._rebuild_from_type_v2", WITH_ATTRIBUTES},
    {"torch._tensor._rebuild_from_type", WITH_ATTRIBUTES},
    {"torch.storage.UntypedStorage", ELEMENT, "U8"},
    {"torch.FloatStorage", ELEMENT, "F32"},
    {"torch.HalfStorage", ELEMENT, "F16"},
    {"torch.BFloat16Storage", ELEMENT, "BF16"},
    {"torch.DoubleStorage", ELEMENT, "F64"},
    {"torch.LongStorage", ELEMENT, "I64"},
    {"torch.IntStorage", ELEMENT, "I32"},
    {"torch.ShortStorage", ELEMENT, "I16"},
    {"torch.CharStorage", ELEMENT, "I8"},
    {"torch.ByteStorage", ELEMENT, "U8"},
    {"torch.BoolStorage", ELEMENT, "BOOL"},
    {"torch.float32", ELEMENT, "F32"},
    {"torch.float16", ELEMENT, "F16"},
    {"torch.bfloat16", ELEMENT, "BF16"},
    {"torch.float64", ELEMENT, "F64"},
    {"torch.int64", ELEMENT, "I64"},
    {"torch.int32", ELEMENT, "I32"},
    {"torch.int16", ELEMENT, "I16"},
    {"torch.int8", ELEMENT, "I8"},
    {"torch.uint64", ELEMENT, "U64"},
    {"torch.uint32", ELEMENT, "U32"},
    {"torch.uint16", ELEMENT, "U16"},
    {"torch.uint8", ELEMENT, "U8"},
    {"torch.bool", ELEMENT, "BOOL"},
    {"torch.float8_e4m3fn", ELEMENT, "F8_E4M3"},
    {"torch.float8_e5m2", ELEMENT, "F8_E5M2"},
    {"torch.float8_e8m0fnu", ELEMENT, "F8_E8M0"},
    {"numpy._core.multiarray._reconstruct", ARRAY},
    {"numpy.core.multiarray._reconstruct", ARRAY},
    {"numpy._core.numeric._frombuffer", ARRAY_OF_BUFFER},
    {"numpy.core.numeric._frombuffer", ARRAY_OF_BUFFER},
    {"numpy.dtype", ARRAY_TYPE},
    {"_codecs.encode", LATIN1},
    {"collections.OrderedDict", MAPPING},
    {"collections.defaultdict", MAPPING},
    {"collections.Counter", MAPPING},
    {"builtins.dict", MAPPING},
    {"torch.Tensor"},
    {"torch.nn.parameter.Parameter"},
    {"torch.Size"},
    {"torch.device"},
    {"torch.torch_version.TorchVersion"},
    {"numpy.ndarray"},
    {"numpy._core.multiarray.scalar"},
    {"numpy.core.multiarray.scalar"},
    {"builtins.list"},
    {"builtins.set"},
    {"builtins.bytes"},
    // Protocol 2 has Python 2's names.
    {"__builtin__.dict", MAPPING},
    {"__builtin__.list"},
    {"__builtin__.set"},
    {"__builtin__.bytes"},
};

static int find_global(const char *name) {
    for (int i = 0; i < LT_COUNT(globals); i++)
        if (strcmp(globals[i].name, name) == 0)
            return i;
    return -1;
}

typedef struct {
    lt_tensor_file *file;
    const lt_map *members; // of an archive
    lt_map storages;       // of the older form: by key, an old_storage
    bool big_endian;
    bool measures; // the older form's storages, and lists nothing
    int visits;
    char name[NAME_BYTES]; // of the value at hand
    lt_arena arena;
    lt_error *err;
} reader;

typedef struct {
    int element_bytes;
    lt_extent extent;
} old_storage;

static const lt_pickled none = {LT_PICKLED_NONE};

static const lt_pickled *item(const lt_pickled *sequence, int index) {
    return sequence && index < sequence->list.count ? sequence->list.items[index] : &none;
}

static role role_of(const lt_pickled *value, lt_pickled_kind kind) {
    return value->kind == kind ? globals[value->integer].role : PLAIN;
}

static bool is_string(const lt_pickled *value) {
    return value->kind == LT_PICKLED_TEXT || value->kind == LT_PICKLED_BYTES;
}

static bool spells(const lt_pickled *value, const char *text) {
    return is_string(value) && value->bytes == (int64_t)strlen(text) &&
           memcmp(value->data, text, strlen(text)) == 0;
}

static bool is_count(const lt_pickled *value) {
    return value->kind == LT_PICKLED_INTEGER && value->integer >= 0;
}

// Returns how many counts there are, or -1.
static int read_counts(const lt_pickled *sequence, int64_t *counts) {
    if (sequence->kind != LT_PICKLED_SEQUENCE || sequence->list.count > LT_STORED_RANK)
        return -1;
    for (int i = 0; i < sequence->list.count; i++) {
        if (!is_count(item(sequence, i)))
            return -1;
        counts[i] = item(sequence, i)->integer;
    }
    return sequence->list.count;
}

static bool set_type(lt_stored_tensor *tensor, const lt_pickled *global) {
    return role_of(global, LT_PICKLED_GLOBAL) == ELEMENT &&
           lt_set_stored_type(tensor, globals[global->integer].type);
}

static lt_code fail_tensor(const reader *r, const char *fault) {
    return lt_fail_tensor(r->file, r->name, fault, r->err);
}

// PyTorch's tensors

static lt_code measure_storage(reader *r, const lt_pickled *key, int element_bytes) {
    void **slot = lt_map_slot(&r->storages, &r->arena, key->data, (size_t)key->bytes);
    if (!slot || (!*slot && !(*slot = LT_NEW(&r->arena, old_storage, 1))))
        return lt_fail_memory(r->err);
    ((old_storage *)*slot)->element_bytes = element_bytes;
    return LT_OK;
}

static const lt_extent *find_storage(const reader *r, const lt_pickled *key) {
    if (!r->members) {
        const old_storage *storage = lt_map_get(&r->storages, key->data, (size_t)key->bytes);
        return storage ? &storage->extent : NULL;
    }
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "data/%.*s", (int)lt_min(key->bytes, NAME_BYTES), key->data);
    return lt_map_get(r->members, name, strlen(name));
}

static lt_code add_tensor(reader *r, role constructor, const lt_pickled *arguments) {
    // ("storage", class, key, device, count), and in the older form also None or a view of it.
    const lt_pickled *id = item(arguments, 0)->arguments, *key = item(id, 2), *view = item(id, 5);
    lt_stored_tensor tensor = {r->name, .big_endian = r->big_endian};
    if (item(arguments, 0)->kind != LT_PICKLED_PERSISTENT || !spells(item(id, 0), "storage") ||
        !set_type(&tensor, item(id, 1)) || !is_string(key))
        return fail_tensor(r, "has no valid storage");
    if (r->measures)
        return measure_storage(r, key, tensor.element_bytes);
    if (constructor == TENSOR_V3 && !set_type(&tensor, item(arguments, 6)))
        return fail_tensor(r, "has no known dtype");
    if (item(arguments, constructor == TENSOR_V3 ? 7 : 6)->list.count > 0)
        return lt_fail(r->err, LT_UNIMPLEMENTED,
                       "%s: tensor '%s' is a negated view; save it after resolve_neg()",
                       r->file->path, r->name);
    int64_t strides[LT_STORED_RANK];
    tensor.rank = read_counts(item(arguments, 2), tensor.shape);
    if (tensor.rank < 0 || read_counts(item(arguments, 3), strides) != tensor.rank)
        return fail_tensor(r, "has no shape and strides of up to 8 axes");
    int64_t first = item(view, 1)->integer;
    if (!is_count(item(arguments, 1)) || first < 0 ||
        __builtin_add_overflow(first, item(arguments, 1)->integer, &first))
        return fail_tensor(r, "has no valid offset");
    tensor.offset = lt_times(first, tensor.element_bytes);
    const lt_extent *storage = find_storage(r, key);
    return storage ? lt_add_stored_tensor(r->file, tensor, strides, *storage, r->err)
                   : fail_tensor(r, "has no data");
}

// NumPy's arrays

static lt_code decode_bytes(reader *r, const lt_pickled *value, lt_extent *extent) {
    if (value->kind == LT_PICKLED_BYTES) {
        *extent = (lt_extent){value->data, 0, value->bytes};
        return LT_OK;
    }
    *extent = (lt_extent){""}; // An array of objects has a list instead.
    const lt_pickled *text = item(value->arguments, 0);
    if (role_of(value, LT_PICKLED_CALL) != LATIN1 || text->kind != LT_PICKLED_TEXT)
        return LT_OK;
    // Many names for one array could otherwise fill the memory.
    if (r->file->arena.used > (size_t)r->file->bytes + VALUES_LIMIT)
        return fail_tensor(r, "is one of too many that share their data");
    char *bytes = LT_NEW(&r->file->arena, char, text->bytes + 1);
    if (!bytes)
        return lt_fail_memory(r->err);
    extent->memory = bytes;
    const unsigned char *utf8 = (const unsigned char *)text->data;
    for (int64_t i = 0; i < text->bytes; i++) {
        const bool is_pair = utf8[i] >= 0x80 && i + 1 < text->bytes;
        bytes[extent->bytes++] = (char)(is_pair ? utf8[i] << 6 | (utf8[i + 1] & 0x3f) : utf8[i]);
        i += is_pair;
    }
    return LT_OK;
}

static lt_code add_array(reader *r, const lt_pickled *shape, const lt_pickled *dtype,
                         bool column_major, const lt_pickled *data) {
    if (r->measures)
        return LT_OK;
    lt_stored_tensor array = {r->name};
    const lt_pickled *type = item(dtype->arguments, 0);
    array.rank = read_counts(shape, array.shape);
    if (array.rank < 0 || role_of(dtype, LT_PICKLED_CALL) != ARRAY_TYPE || !is_string(type))
        return fail_tensor(r, "has no type, or no shape of up to 8 axes");
    char descr[8];
    snprintf(descr, sizeof descr, "%c%.*s", spells(item(dtype->state, 1), ">") ? '>' : '<',
             (int)lt_min(type->bytes, 6), type->data);
    lt_extent extent;
    LT_TRY(decode_bytes(r, data, &extent));
    return lt_add_numpy_array(r->file, array, descr, column_major, extent, r->err);
}

// The walk through dicts and lists

static lt_code visit(reader *r, const lt_pickled *value, int depth);

static lt_code fail_tangled(const reader *r) {
    return lt_fail(r->err, LT_RESOURCE_EXHAUSTED,
                   "%s: its values are too many or too deeply nested, at '%.80s'; save the tensors "
                   "alone",
                   r->file->path, r->name);
}

// A key that is a tuple, such as (3, "mlp"), gives "3.mlp".
static lt_code append_key(reader *r, const lt_pickled *key, int depth) {
    if (depth > DEPTH_LIMIT || ++r->visits > VISIT_LIMIT)
        return fail_tangled(r);
    if (key->kind == LT_PICKLED_SEQUENCE) {
        for (int i = 0; i < key->list.count; i++)
            LT_TRY(append_key(r, item(key, i), depth + 1));
        return LT_OK;
    }
    const size_t length = strlen(r->name), room = sizeof r->name - length;
    const char *dot = length ? "." : "";
    char *end = r->name + length;
    lt_extent scalar = {0};
    int64_t integer = key->integer;
    // A NumPy integer is a call with its dtype and its bytes.
    const lt_pickled *type = item(item(key->arguments, 0)->arguments, 0);
    if (key->kind == LT_PICKLED_CALL && (spells(type, "i8") || spells(type, "i4"))) {
        LT_TRY(decode_bytes(r, item(key->arguments, 1), &scalar));
        integer = scalar.bytes && (scalar.memory[scalar.bytes - 1] & 0x80) ? -1 : 0;
        memcpy(&integer, scalar.memory, (size_t)lt_min(scalar.bytes, sizeof integer));
    }
    int added;
    if (is_string(key))
        added = snprintf(end, room, "%s%.*s", dot, (int)lt_min(key->bytes, NAME_BYTES), key->data);
    else if (key->kind == LT_PICKLED_INTEGER || scalar.bytes)
        added = snprintf(end, room, "%s%" PRId64, dot, integer);
    else if (key->kind == LT_PICKLED_FLOAT)
        added = snprintf(end, room, "%s%g", dot, key->real);
    else
        added = snprintf(end, room, "%s%s", dot, key->kind == LT_PICKLED_NONE ? "None" : "_");
    return (size_t)added < room ? LT_OK : fail_tangled(r);
}

static lt_code visit_under(reader *r, const lt_pickled *key, const lt_pickled *value, int depth) {
    if (value->kind < LT_PICKLED_SEQUENCE)
        return ++r->visits > VISIT_LIMIT ? fail_tangled(r) : LT_OK;
    const size_t length = strlen(r->name);
    LT_TRY(append_key(r, key, depth));
    LT_TRY(visit(r, value, depth + 1));
    r->name[length] = '\0';
    return LT_OK;
}

static lt_code visit_pairs(reader *r, const lt_pickled *dict, int depth) {
    for (int i = 0; i < dict->list.count; i += 2)
        LT_TRY(visit_under(r, item(dict, i), item(dict, i + 1), depth));
    return LT_OK;
}

static lt_code visit_call(reader *r, const lt_pickled *call, int depth) {
    const lt_pickled *arguments = call->arguments, *first = item(arguments, 0);
    const role constructor = role_of(call, LT_PICKLED_CALL);
    switch (constructor) {
    case TENSOR:
    case TENSOR_V3:
        return add_tensor(r, constructor, arguments);
    case PARAMETER:
        return visit(r, first, depth + 1);
    case WITH_ATTRIBUTES:
        if (first->kind != LT_PICKLED_GLOBAL)
            return fail_tensor(r, "has no constructor");
        return visit(
            r, &(lt_pickled){LT_PICKLED_CALL, first->integer, .arguments = item(arguments, 2)},
            depth + 1);
    case ARRAY:
        return add_array(r, item(call->state, 1), item(call->state, 2),
                         item(call->state, 3)->integer, item(call->state, 4));
    case ARRAY_OF_BUFFER:
        if (!spells(item(arguments, 3), "C") && !spells(item(arguments, 3), "F"))
            return lt_fail(r->err, LT_UNIMPLEMENTED,
                           "%s: array '%s' has permuted axes; save its ascontiguousarray()",
                           r->file->path, r->name);
        return add_array(r, item(arguments, 2), item(arguments, 1), spells(item(arguments, 3), "F"),
                         first);
    case MAPPING: // Python 2 gives an OrderedDict its pairs as an argument.
        for (int i = 0; first->kind == LT_PICKLED_SEQUENCE && i < first->list.count; i++)
            LT_TRY(visit_under(r, item(item(first, i), 0), item(item(first, i), 1), depth));
        if (first->kind == LT_PICKLED_DICT)
            LT_TRY(visit_pairs(r, first, depth));
        return visit_pairs(r, call, depth);
    default:
        return LT_OK;
    }
}

static lt_code visit(reader *r, const lt_pickled *value, int depth) {
    if (depth > DEPTH_LIMIT || r->file->count >= TENSOR_LIMIT)
        return fail_tangled(r);
    if (value->kind == LT_PICKLED_CALL)
        return visit_call(r, value, depth);
    if (value->kind == LT_PICKLED_DICT)
        return visit_pairs(r, value, depth);
    for (int i = 0; value->kind == LT_PICKLED_SEQUENCE && i < value->list.count; i++)
        LT_TRY(visit_under(r, &(lt_pickled){LT_PICKLED_INTEGER, i}, item(value, i), depth));
    return LT_OK;
}

// The two forms of file

static lt_code open_pickle(reader *r, lt_extent extent, lt_pickle_input *input) {
    r->arena.limit = VALUES_LIMIT;
    *input =
        (lt_pickle_input){.bytes = extent.bytes, .find_global = find_global, .arena = &r->arena};
    return lt_map_extent(r->file, extent, &input->data, r->err);
}

static lt_code read_pickle(const reader *r, lt_pickle_input *input, const lt_pickled **value) {
    if (lt_pickle_read(input, value, r->err) == LT_OK)
        return LT_OK;
    return r->arena.over_limit ? fail_tangled(r) : lt_error_context(r->err, "%s", r->file->path);
}

static lt_code list_archive(reader *r) {
    const lt_extent *order = lt_map_get(r->members, "byteorder", strlen("byteorder"));
    if (order && order->bytes > 0) {
        const char *word;
        LT_TRY(lt_map_extent(r->file, *order, &word, r->err));
        r->big_endian = *word == 'b';
    }
    lt_pickle_input input;
    const lt_pickled *root;
    LT_TRY(open_pickle(r, *(lt_extent *)lt_map_get(r->members, "data.pkl", strlen("data.pkl")),
                       &input));
    LT_TRY(read_pickle(r, &input, &root));
    return visit(r, root, 0);
}

// The storages follow the pickles in the order of `keys`, each after its count of elements.
static lt_code place_storages(reader *r, const lt_pickled *keys, int64_t at) {
    for (int i = 0; i < keys->list.count; i++) {
        const lt_pickled *key = item(keys, i);
        old_storage *storage =
            is_string(key) ? lt_map_get(&r->storages, key->data, (size_t)key->bytes) : NULL;
        if (!storage)
            return lt_fail(r->err, LT_UNIMPLEMENTED,
                           "%s: it has a storage that is no tensor's; save the tensors alone",
                           r->file->path);
        uint64_t count;
        LT_TRY(lt_read_file_bytes(r->file, at, sizeof count, &count, r->err));
        at += sizeof count;
        count = count < INT64_MAX / 16 ? count : INT64_MAX / 16; // so that nothing overflows
        storage->extent = (lt_extent){NULL, at, (int64_t)count * storage->element_bytes};
        at += storage->extent.bytes;
        if (at > r->file->bytes)
            return lt_fail_truncated(r->file, r->file->bytes, at, r->err);
    }
    return LT_OK;
}

// The older form has five pickles: a magic number, a version, facts about the machine, the value
// and its storages' keys. A file without the magic number is just a value.
static lt_code list_unzipped(reader *r) {
    static const char magic[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    lt_pickle_input input;
    const lt_pickled *root, *keys;
    LT_TRY(open_pickle(r, (lt_extent){.bytes = r->file->bytes}, &input));
    LT_TRY(read_pickle(r, &input, &root));
    if (root->kind != LT_PICKLED_LONG || root->bytes != sizeof magic - 1 ||
        memcmp(root->data, magic, sizeof magic - 1) != 0)
        return visit(r, root, 0);
    for (int i = 0; i < 3; i++)
        LT_TRY(read_pickle(r, &input, &root));
    LT_TRY(read_pickle(r, &input, &keys));
    r->measures = true;
    LT_TRY(visit(r, root, 0));
    LT_TRY(place_storages(r, keys, input.at));
    r->measures = false;
    r->visits = 0;
    return visit(r, root, 0);
}

lt_code lt_list_pickle(lt_tensor_file *file, const lt_map *members, lt_error *err) {
    reader r = {file, members, .err = err};
    const lt_code code = members ? list_archive(&r) : list_unzipped(&r);
    lt_arena_free(&r.arena);
    return code;
}
