// Binds indices as NumPy has them, except that an integer never makes axes change order.
#ifndef LT_TRACE_COMPILE_INDEX_H
#define LT_TRACE_COMPILE_INDEX_H

#include "trace/compile/binder.h"

typedef struct {
    enum {
        LT_ITEM_SLICE,
        LT_ITEM_INTEGER,
        LT_ITEM_LIST,
        LT_ITEM_TENSOR,
        LT_ITEM_NEW_AXIS,
        LT_ITEM_POSITIONS, // of span() or role(): held as a list, but as free to combine as a slice
    } kind;
    int at;
    lt_bounds bounds; // an integer is its start
    const int32_t *list;
    int64_t count;
    lt_term *term;
    bool paired;       // it is one of several lists, which go together; see pairs.h
    const char *token; // if a quoted token gave one of its numbers
    bool from_text;    // span() or role() gave one of them
} lt_index_item;

// An item for every axis, and one for each new axis.
typedef struct {
    lt_index_item items[2 * LT_MAX_RANK];
    int count;
} lt_index;

// `syntax` may be NULL, for everything.
lt_code lt_bind_index(lt_binder *b, const lt_syntax *syntax, int rank, lt_index *index);
// What an integer, a slice or a list takes of `size`. Negative ones count back from `end`.
lt_code lt_resolve_item(lt_binder *b, const lt_index_item *item, const char *axis, int64_t size,
                        int64_t end, lt_pick *pick);
// Refuses a quoted token, for an axis that runs over positions.
lt_code lt_check_is_position(lt_binder *b, const lt_index_item *item);
// Refuses positions from span() or role(), for any axis but a path's tokens or keys.
lt_code lt_check_is_not_from_text(lt_binder *b, const lt_index_item *item);
lt_index_item lt_item_of_pick(const lt_pick *pick, int at);
lt_code lt_apply_index(lt_binder *b, const lt_index *index, lt_term **term);

#endif
