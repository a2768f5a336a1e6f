#include "trace/compile/binder.h"

// A formula, and what must hold of a run that it is to serve.
typedef struct {
    const lt_formula *formula;
    const char **names; // none of which that run may give a meaning of its own
    int name_count;
} reusable;

lt_code lt_parse_once(lt_compiler *compiler, const char *source, const lt_script **script) {
    *script = lt_map_get(&compiler->scripts, source, strlen(source));
    if (*script)
        return LT_OK;
    LT_TRY(lt_parse(source, compiler->plan->setting.limits, &compiler->scratch, script,
                    compiler->err));
    void **slot = lt_map_slot(&compiler->scripts, &compiler->scratch, source, strlen(source));
    if (!slot)
        return lt_fail_memory(compiler->err);
    *slot = (void *)*script;
    return LT_OK;
}

static lt_code add_ref(lt_compiler *compiler, lt_path_refs *refs, lt_path_ref ref) {
    lt_path_ref *added = LT_PUSH(&compiler->scratch, &refs->list);
    if (!added)
        return lt_fail_memory(compiler->err);
    *added = ref;
    return LT_OK;
}

static lt_code expand_path(lt_binder *b, lt_path_refs *refs) {
    const lt_script *script;
    LT_TRY(lt_parse_once(b->compiler, b->frame->source, &script));
    const lt_syntax *whole =
        script->statements.children.count == 1 ? script->statements.children.items[0] : NULL;
    lt_path_syntax path = {whole};
    if (whole && whole->kind == LT_SYNTAX_POSTFIX)
        path = (lt_path_syntax){whole->children.items[0], whole->children.items + 1,
                                whole->children.count - 1};
    if (!whole || whole->keyword || path.head->kind != LT_SYNTAX_NAME ||
        script->results.children.count || script->parameters.children.count)
        return lt_fail(b->err, LT_INVALID_ARGUMENT,
                       "this is not a path; a formula belongs in the expression");
    lt_found_path first, found;
    LT_TRY(lt_find_path(b, path, -1, &first));
    refs->wildcard = first.wildcard;
    if (first.wildcard && first.blocks.count == 0)
        return lt_fail(b->err, LT_INVALID_ARGUMENT, "it selects none of the %d blocks",
                       b->compiler->facts->blocks);
    for (int64_t i = 0; i < (first.wildcard ? first.blocks.count : 1); i++) {
        LT_TRY(lt_find_path(b, path, (int)lt_pick_at(&first.blocks, i), &found));
        if (path.suffixes && found.suffixes_used < path.count)
            return lt_bind_fail(b, path.suffixes[found.suffixes_used]->at,
                                "a path ends with one index; the rest belongs in the expression");
        // Clients stack the results, and must not have two orders to choose from.
        if (i > 0 && found.ref.block <= refs->list.items[i - 1].block)
            return lt_fail(b->err, LT_INVALID_ARGUMENT,
                           "list its blocks in rising order, and each once");
        LT_TRY(add_ref(b->compiler, refs, found.ref));
    }
    return LT_OK;
}

lt_code lt_compile_path(lt_compiler *compiler, const char *path, const lt_path_refs **refs) {
    *refs = lt_map_get(&compiler->paths, path, strlen(path));
    if (*refs)
        return LT_OK;
    lt_path_refs *found = LT_NEW(&compiler->scratch, lt_path_refs, 1);
    if (!found)
        return lt_fail_memory(compiler->err);
    lt_frame frame = {.source = path};
    lt_binder b = {compiler, &compiler->scratch, compiler->err, .frame = &frame};
    LT_TRY(path[0] ? expand_path(&b, found) : add_ref(compiler, found, (lt_path_ref){.block = -1}));
    void **slot = lt_map_slot(&compiler->paths, &compiler->scratch, path, strlen(path));
    if (!slot)
        return lt_fail_memory(compiler->err);
    *refs = *slot = found;
    return LT_OK;
}

static lt_code add_results(lt_binder *b, const lt_bound *value, const char *suffix) {
    lt_arena *arena = &b->compiler->plan->arena;
    if (value->kind != LT_BOUND_RECORD) {
        lt_result *result = LT_PUSH(arena, &b->formula->results);
        if (!result)
            return lt_fail_memory(b->err);
        result->suffix = suffix;
        return lt_as_term(b, value, &result->term);
    }
    for (int i = 0; i < value->count; i++) {
        if (b->role == LT_AS_REPORT && !suffix[0] && strcmp(value->items[i].name, "D") == 0)
            continue;
        const char *longer = lt_arena_printf(arena, "%s.%s", suffix, value->items[i].name);
        LT_TRY(longer ? add_results(b, &value->items[i], longer) : lt_fail_memory(b->err));
    }
    return LT_OK;
}

static lt_code bind_edit(lt_binder *b) {
    const lt_node *node = b->frame->ref->node;
    if (!node || !b->frame->tap->expr[0])
        return lt_fail(b->err, LT_INVALID_ARGUMENT, "an edit needs both a path and an expression");
    if (!node->editable)
        return lt_fail(b->err, LT_INVALID_ARGUMENT, "%s is read-only", node->path);
    lt_bound result;
    LT_TRY(lt_select_path(b, b->frame->ref));
    LT_TRY(lt_bind_tap(b, &result));
    const lt_bound *new_value = result.kind == LT_BOUND_RECORD ? NULL : &result;
    b->formula->reports = !new_value;
    for (int i = 0; b->formula->reports && i < result.count; i++)
        if (strcmp(result.items[i].name, "D") == 0)
            new_value = &result.items[i];
    if (!new_value)
        return lt_fail(b->err, LT_INVALID_ARGUMENT,
                       "it has several results, so the new value must be the one named D");
    lt_term *term;
    LT_TRY(lt_as_term(b, new_value, &term));
    return lt_assign_edit(b, term);
}

static lt_code bind_formula(lt_binder *b) {
    if (b->role == LT_AS_EDIT)
        return bind_edit(b);
    lt_bound result;
    LT_TRY(lt_bind_tap(b, &result));
    return add_results(b, &result, "");
}

static lt_code build_formula(lt_binder *b) {
    lt_plan *plan = b->compiler->plan;
    bool edit = b->role == LT_AS_EDIT;
    const lt_frame fresh = *b->frame;
    LT_TRY(bind_formula(b));
    if (b->wants_whole_logits) {
        b->whole_logits = true;
        b->steps = b->formula->terms.count = b->formula->results.count = 0;
        *b->frame = fresh;
        LT_TRY(bind_formula(b));
    }
    lt_formula_prune(b->formula);
    LT_TRY(lt_formula_group(b->formula, &plan->arena, b->err));
    LT_TRY(lt_formula_fuse(b->formula, edit, !plan->setting.no_fusing, &plan->arena, b->err));
    LT_TRY(lt_formula_measure(b->formula, plan->setting.model, plan->setting.limits, b->err));
    LT_TRY(lt_number_constants(b->compiler, b->formula));
    return edit ? lt_review_edit(b) : LT_OK;
}

static bool serves(const lt_compiler *compiler, const reusable *known, int run) {
    for (int i = 0; i < known->name_count; i++) {
        const lt_name *shared = lt_names_find(&compiler->names, known->names[i]);
        if (lt_names_find(&compiler->run_names[run], known->names[i]) ||
            (shared && shared->kind == LT_NAME_RUN && shared->index == run))
            return false;
    }
    for (int i = 0; i < known->formula->terms.count; i++) {
        const lt_term *term = known->formula->terms.items[i];
        if (term->kind == LT_TERM_READ && term->read.run == run)
            return false;
    }
    return true;
}

static lt_code compile(lt_binder *b, const void *key, size_t key_bytes) {
    lt_compiler *compiler = b->compiler;
    b->formula = LT_NEW(&compiler->plan->arena, lt_formula, 1);
    if (!b->formula)
        return lt_fail_memory(b->err);
    b->formula->id = compiler->plan->formula_count++;
    LT_TRY(build_formula(b));
    if (b->personal)
        return LT_OK;
    reusable known = {b->formula, b->names_asked.items, b->names_asked.count};
    void **slot = lt_map_slot(&compiler->formulas, &compiler->scratch, key, key_bytes);
    if (!slot || !(*slot = lt_arena_copy(&compiler->scratch, &known, sizeof known)))
        return lt_fail_memory(b->err);
    return LT_OK;
}

lt_code lt_compile_tap(lt_compiler *compiler, int run, const lt_tap_spec *tap,
                       const lt_path_ref *ref, lt_tap_role role, const lt_formula **formula) {
    const lt_run_plan *of = &compiler->plan->runs[run];
    const lt_script *script = NULL;
    // Runs share a tap's memory, but each takes the time to read it.
    compiler->text_bytes += (int64_t)(strlen(tap->path) + strlen(tap->expr));
    if (compiler->text_bytes > compiler->plan->setting.limits->max_plan_memory) {
        compiler->scratch.over_limit = true;
        return lt_fail_memory(compiler->err);
    }
    if (tap->expr[0])
        LT_TRY(lt_parse_once(compiler, tap->expr, &script));
    // A capture does not see its own name, so two that differ only in their names may differ.
    bool hides_a_name =
        role == LT_AS_CAPTURE && tap->name[0] && lt_names_find(&compiler->names, tap->name) != NULL;
    const uintptr_t key[] = {(uintptr_t)ref,
                             (uintptr_t)script,
                             role,
                             (uintptr_t)of->rows,
                             (uintptr_t)of->prompt,
                             of->edits_logits,
                             of->edits_parts,
                             hides_a_name ? (uintptr_t)tap : 0};
    const reusable *known = lt_map_get(&compiler->formulas, key, sizeof key);
    if (known && serves(compiler, known, run)) {
        *formula = known->formula;
        return LT_OK;
    }
    lt_arena scratch = {.limit = compiler->scratch.limit};
    lt_frame frame = {run, tap, ref, "", .indexed_run = run};
    lt_binder b = {compiler, &scratch, compiler->err, run, role, .frame = &frame};
    lt_code code = compile(&b, key, sizeof key);
    compiler->text_bytes += b.steps; // which covers the captures that it names
    compiler->scratch.over_limit |= scratch.over_limit;
    lt_arena_free(&scratch);
    *formula = b.formula;
    return code;
}
