// The opcodes have the names that Python's pickletools gives them.
#include "files/pickle.h"

#include "base/map.h"
#include "base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MARK = '(',
    STOP = '.',
    POP = '0',
    POP_MARK = '1',
    DUP = '2',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    INT = 'I',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    EMPTY_TUPLE = ')',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    LONG4 = 0x8b,
    SHORT_BINUNICODE = 0x8c,
    BINUNICODE8 = 0x8d,
    BINBYTES8 = 0x8e,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    FROZENSET = 0x91,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
    BYTEARRAY8 = 0x96,
};

// The bytes of the number that follows each opcode that has one.
static const uint8_t argument_bytes[256] = {
    [PROTO] = 1,      [BININT1] = 1,        [BINGET] = 1,          [BINPUT] = 1,
    [LONG1] = 1,      [SHORT_BINBYTES] = 1, [SHORT_BINSTRING] = 1, [SHORT_BINUNICODE] = 1,
    [BININT2] = 2,    [BININT] = 4,         [LONG_BINGET] = 4,     [LONG_BINPUT] = 4,
    [LONG4] = 4,      [BINBYTES] = 4,       [BINSTRING] = 4,       [BINUNICODE] = 4,
    [FRAME] = 8,      [BINFLOAT] = 8,       [BINBYTES8] = 8,       [BINUNICODE8] = 8,
    [BYTEARRAY8] = 8,
};

typedef struct {
    lt_pickle_input *in;
    LT_LIST(lt_pickled *) stack;
    LT_LIST(int) marks; // heights of the stack
    lt_map memo;
    lt_error *err;
} machine;

static lt_code fail_damaged(const machine *m) {
    return lt_fail(m->err, LT_DATA_LOSS,
                   "its pickle is truncated or damaged at byte %" PRId64
                   "; download or copy it again",
                   m->in->at);
}

static lt_code take(const machine *m, uint64_t bytes, const char **data) {
    if (bytes > (uint64_t)(m->in->bytes - m->in->at))
        return fail_damaged(m);
    *data = m->in->data + m->in->at;
    m->in->at += (int64_t)bytes;
    return LT_OK;
}

static lt_code take_line(const machine *m, lt_pickled *line) {
    const char *start = m->in->data + m->in->at;
    const char *end = memchr(start, '\n', (size_t)(m->in->bytes - m->in->at));
    if (!end)
        return fail_damaged(m);
    *line = (lt_pickled){LT_PICKLED_TEXT, .data = start, .bytes = end - start};
    m->in->at += line->bytes + 1;
    return LT_OK;
}

static lt_code push(machine *m, lt_pickled *value) {
    lt_pickled **slot = value ? LT_PUSH(m->in->arena, &m->stack) : NULL;
    if (!slot)
        return lt_fail_memory(m->err);
    *slot = value;
    return LT_OK;
}

static lt_code push_new(machine *m, lt_pickled value) {
    return push(m, lt_arena_copy(m->in->arena, &value, sizeof value));
}

static lt_code pop(machine *m, lt_pickled **value) {
    if (m->stack.count == 0)
        return fail_damaged(m);
    *value = m->stack.items[--m->stack.count];
    return LT_OK;
}

static lt_code peek(machine *m, lt_pickled **value) {
    LT_TRY(pop(m, value));
    m->stack.count++;
    return LT_OK;
}

// The height of the stack at the last mark, or -1.
static int pop_mark(machine *m) {
    return m->marks.count ? m->marks.items[--m->marks.count] : -1;
}

static lt_code move_items(machine *m, int first, lt_pickled *container) {
    if (first < 0 || first > m->stack.count)
        return fail_damaged(m);
    for (int i = first; i < m->stack.count; i++) {
        lt_pickled **slot = LT_PUSH(m->in->arena, &container->list);
        if (!slot)
            return lt_fail_memory(m->err);
        *slot = m->stack.items[i];
    }
    m->stack.count = first;
    return LT_OK;
}

static lt_code push_sequence(machine *m, int first) {
    lt_pickled sequence = {LT_PICKLED_SEQUENCE};
    LT_TRY(move_items(m, first, &sequence));
    return push_new(m, sequence);
}

// Adds the stack's items, from `first` on, to the container under them.
static lt_code extend(machine *m, int first, bool pairs) {
    if (first < 1 || first > m->stack.count)
        return fail_damaged(m);
    lt_pickled *container = m->stack.items[first - 1];
    const bool fits =
        pairs ? (m->stack.count - first) % 2 == 0 &&
                    (container->kind == LT_PICKLED_DICT || container->kind == LT_PICKLED_CALL)
              : container->kind == LT_PICKLED_SEQUENCE;
    return fits ? move_items(m, first, container) : fail_damaged(m);
}

static lt_code push_bytes(machine *m, lt_pickled_kind kind, uint64_t bytes) {
    lt_pickled value = {kind, .bytes = (int64_t)bytes};
    LT_TRY(take(m, bytes, &value.data));
    if (kind == LT_PICKLED_LONG && bytes <= sizeof value.integer) {
        value.kind = LT_PICKLED_INTEGER;
        value.integer = bytes && (value.data[bytes - 1] & 0x80) ? -1 : 0;
        memcpy(&value.integer, value.data, bytes);
    }
    return push_new(m, value);
}

static lt_code push_integer(machine *m, int64_t integer) {
    return push_new(m, (lt_pickled){LT_PICKLED_INTEGER, integer});
}

// Python 2 writes an integer past 32 bits as a line of digits.
static lt_code push_decimal(machine *m) {
    lt_pickled line;
    LT_TRY(take_line(m, &line));
    char digits[24];
    snprintf(digits, sizeof digits, "%.*s", (int)lt_min(line.bytes, sizeof digits), line.data);
    return push_integer(m, strtoimax(digits, NULL, 10));
}

static lt_code push_global(machine *m, const lt_pickled *module, const lt_pickled *attribute) {
    if (module->kind != LT_PICKLED_TEXT || attribute->kind != LT_PICKLED_TEXT)
        return fail_damaged(m);
    char name[256];
    snprintf(name, sizeof name, "%.*s.%.*s", (int)lt_min(module->bytes, 120), module->data,
             (int)lt_min(attribute->bytes, 120), attribute->data);
    const int global = m->in->find_global(name);
    if (global < 0)
        return lt_fail(m->err, LT_UNIMPLEMENTED,
                       "its pickle asks for %s, and only tensors, numbers and strings in dicts and "
                       "lists are read; save those alone, as a state_dict() has them",
                       name);
    return push_new(m, (lt_pickled){LT_PICKLED_GLOBAL, global});
}

static lt_code remember(machine *m, uint64_t index) {
    lt_pickled *top;
    LT_TRY(peek(m, &top));
    void **slot = lt_map_slot(&m->memo, m->in->arena, &index, sizeof index);
    if (!slot)
        return lt_fail_memory(m->err);
    *slot = top;
    return LT_OK;
}

static lt_code recall(machine *m, uint64_t index) {
    lt_pickled *value = lt_map_get(&m->memo, &index, sizeof index);
    return value ? push(m, value) : fail_damaged(m);
}

static lt_code push_mark(machine *m) {
    int *mark = LT_PUSH(m->in->arena, &m->marks);
    if (!mark)
        return lt_fail_memory(m->err);
    *mark = m->stack.count;
    return LT_OK;
}

static lt_code combine_top_two(machine *m, int opcode) {
    lt_pickled *first, *second;
    LT_TRY(pop(m, &second));
    LT_TRY(pop(m, &first));
    if (opcode == STACK_GLOBAL)
        return push_global(m, first, second);
    if (opcode == BUILD && first->kind == LT_PICKLED_CALL) {
        first->state = second;
        return push(m, first);
    }
    if (opcode == BUILD || first->kind != LT_PICKLED_GLOBAL || second->kind != LT_PICKLED_SEQUENCE)
        return fail_damaged(m);
    return push_new(m, (lt_pickled){LT_PICKLED_CALL, first->integer, .arguments = second});
}

static lt_code step(machine *m, int opcode, uint64_t argument) {
    lt_pickled *top, value = {LT_PICKLED_FLOAT}, attribute;
    switch (opcode) {
    case PROTO:
    case FRAME:
        return LT_OK;
    case NONE:
        return push_new(m, (lt_pickled){LT_PICKLED_NONE});
    case NEWTRUE:
    case NEWFALSE:
        return push_integer(m, opcode == NEWTRUE);
    case BININT:
    case BININT1:
    case BININT2:
        return push_integer(m, (int32_t)argument);
    case INT:
        return push_decimal(m);
    case LONG1:
    case LONG4:
        return push_bytes(m, LT_PICKLED_LONG, argument);
    case BINFLOAT:
        argument = __builtin_bswap64(argument);
        memcpy(&value.real, &argument, sizeof value.real);
        return push_new(m, value);
    case SHORT_BINUNICODE:
    case BINUNICODE:
    case BINUNICODE8:
        return push_bytes(m, LT_PICKLED_TEXT, argument);
    case SHORT_BINSTRING:
    case BINSTRING:
    case SHORT_BINBYTES:
    case BINBYTES:
    case BINBYTES8:
    case BYTEARRAY8:
        return push_bytes(m, LT_PICKLED_BYTES, argument);
    case MARK:
        return push_mark(m);
    case EMPTY_DICT:
        return push_new(m, (lt_pickled){LT_PICKLED_DICT});
    case EMPTY_TUPLE:
    case EMPTY_LIST:
    case EMPTY_SET:
        return push_sequence(m, m->stack.count);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return push_sequence(m, m->stack.count - (opcode - TUPLE1 + 1));
    case TUPLE:
    case FROZENSET:
        return push_sequence(m, pop_mark(m));
    case APPEND:
        return extend(m, m->stack.count - 1, false);
    case SETITEM:
        return extend(m, m->stack.count - 2, true);
    case APPENDS:
    case ADDITEMS:
    case SETITEMS:
        return extend(m, pop_mark(m), opcode == SETITEMS);
    case POP:
        return pop(m, &top);
    case POP_MARK:
        return move_items(m, pop_mark(m), &value);
    case DUP:
        LT_TRY(peek(m, &top));
        return push(m, top);
    case BINPUT:
    case LONG_BINPUT:
    case MEMOIZE:
        return remember(m, opcode == MEMOIZE ? m->memo.count : argument);
    case BINGET:
    case LONG_BINGET:
        return recall(m, argument);
    case GLOBAL:
        LT_TRY(take_line(m, &value));
        LT_TRY(take_line(m, &attribute));
        return push_global(m, &value, &attribute);
    case BINPERSID:
        LT_TRY(pop(m, &top));
        return push_new(m, (lt_pickled){LT_PICKLED_PERSISTENT, .arguments = top});
    case STACK_GLOBAL:
    case REDUCE:
    case NEWOBJ:
    case BUILD:
        return combine_top_two(m, opcode);
    default:
        return lt_fail(m->err, LT_UNIMPLEMENTED,
                       "its pickle has the opcode 0x%02x at byte %" PRId64
                       ", which no file of tensors needs; download or save it again",
                       (unsigned)opcode, m->in->at - 1);
    }
}

lt_code lt_pickle_read(lt_pickle_input *input, const lt_pickled **value, lt_error *err) {
    machine m = {input, .err = err};
    for (;;) {
        const char *data;
        LT_TRY(take(&m, 1, &data));
        const int opcode = (unsigned char)*data;
        if (opcode == STOP)
            return pop(&m, (lt_pickled **)value);
        uint64_t argument = 0;
        LT_TRY(take(&m, argument_bytes[opcode], &data));
        memcpy(&argument, data, argument_bytes[opcode]);
        LT_TRY(step(&m, opcode, argument));
    }
}
