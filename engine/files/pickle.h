// Reads a pickle of protocol 2 to 5 as data. Where Python would import a name or call it, the
// result only records that, so nothing runs.
#ifndef LT_FILES_PICKLE_H
#define LT_FILES_PICKLE_H

#include "base/arena.h"

#include <stdint.h>

typedef enum {
    LT_PICKLED_NONE,
    LT_PICKLED_INTEGER, // booleans too
    LT_PICKLED_FLOAT,
    LT_PICKLED_TEXT,       // UTF-8
    LT_PICKLED_BYTES,      // also Python 2's strings
    LT_PICKLED_LONG,       // an integer past 64 bits, as its bytes
    LT_PICKLED_SEQUENCE,   // a tuple, a list or a set
    LT_PICKLED_DICT,       // its items are keys and values in turn
    LT_PICKLED_GLOBAL,     // `integer` is what `find_global` gave
    LT_PICKLED_CALL,       // of such a global; its items are the keys and values set on the result
    LT_PICKLED_PERSISTENT, // `arguments` is the id of something stored outside the pickle
} lt_pickled_kind;

// Values may be shared, and may contain themselves.
typedef struct lt_pickled {
    lt_pickled_kind kind;
    int64_t integer;
    double real;
    const char *data; // of text or bytes, inside the pickle and with no NUL after it
    int64_t bytes;
    LT_LIST(struct lt_pickled *) list;
    const struct lt_pickled *arguments, *state; // the state is what __setstate__ would get
} lt_pickled;

typedef struct {
    const char *data;
    int64_t bytes, at; // reading a pickle moves `at` past it
    // A number for a name such as "collections.OrderedDict", or a negative one to refuse it.
    int (*find_global)(const char *name);
    lt_arena *arena; // for the values; its limit bounds the work
} lt_pickle_input;

// Messages name no file.
lt_code lt_pickle_read(lt_pickle_input *input, const lt_pickled **value, lt_error *err);

#endif
