#include "trace/plan/names.h"

const char *lt_name_kind_text(lt_name_kind kind) {
    return kind == LT_NAME_OPERAND ? "an operand" : kind == LT_NAME_RUN ? "a run" : "a capture";
}

const lt_name *lt_names_find(const lt_names *names, const char *text) {
    return lt_map_get(&names->by_text, text, strlen(text));
}

lt_code lt_names_add(lt_names *names, const lt_names *outer, lt_name name, lt_arena *arena,
                     lt_error *err) {
    const lt_name *other = lt_names_find(names, name.text);
    if (!other && outer)
        other = lt_names_find(outer, name.text);
    if (other)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the name \"%.80s\" is given twice, to %s and to %s: rename one", name.text,
                       lt_name_kind_text(other->kind), lt_name_kind_text(name.kind));
    lt_name *kept = lt_arena_copy(arena, &name, sizeof name);
    const lt_name **listed = LT_PUSH(arena, &names->all);
    void **slot = lt_map_slot(&names->by_text, arena, name.text, strlen(name.text));
    if (!kept || !listed || !slot)
        return lt_fail_memory(err);
    *listed = *slot = kept;
    return LT_OK;
}
