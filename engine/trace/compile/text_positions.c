#include "trace/compile/text_positions.h"

#include "base/util.h"
#include "trace/compile/bind.h"
#include "trace/compile/emit.h"
#include "trace/compile/prompt_text.h"

#include <math.h>

static bool is_named(const lt_syntax *call, const char *function) {
    return strcmp(call->text, function) == 0;
}

bool lt_finds_positions(const char *function) {
    static const char *const functions[] = {"span", "role", "first", "last"};
    for (int i = 0; i < LT_COUNT(functions); i++)
        if (strcmp(function, functions[i]) == 0)
            return true;
    return false;
}

lt_code lt_bind_text_operand(lt_binder *b, const lt_name *name, int at, lt_bound *value) {
    *value =
        (lt_bound){LT_BOUND_STRING, at, .text = name->operand_text, .text_operand = name->text};
    return lt_count_text(b->compiler, (int64_t)strlen(name->operand_text));
}

lt_code lt_check_arithmetic(lt_binder *b, lt_function function, const lt_bound *value) {
    const bool compares = function == LT_FN_EQUAL || function == LT_FN_NOT_EQUAL;
    if (value->kind != LT_BOUND_STRING || !value->text_operand || compares)
        return LT_OK;
    return lt_bind_fail(b, value->at,
                        "the operand \"%.80s\" is the text \"%.40s\", and this needs a number",
                        value->text_operand, value->text);
}

static lt_bound bound_position(int at, double position) {
    return (lt_bound){LT_BOUND_NUMBER, at, position, .integer = true, .is_position = true};
}

// A list of `count` positions, which are yet to be filled in.
static lt_code make_positions(lt_binder *b, int at, int count, lt_bound *value) {
    LT_TRY(lt_count_text(b->compiler, count));
    *value = (lt_bound){LT_BOUND_LIST, at, .items = LT_NEW(b->scratch, lt_bound, count),
                        .count = count, .is_position = true};
    return value->items ? LT_OK : lt_fail_memory(b->err);
}

static lt_code check_arguments(lt_binder *b, const lt_syntax *call, int most, const char *usage) {
    bool fits = call->children.count >= 1 && call->children.count <= most;
    for (int i = 0; fits && i < call->children.count; i++)
        fits = !call->children.items[i]->keyword;
    return fits ? LT_OK : lt_bind_fail(b, call->at, "%s is written %s", call->text, usage);
}

// In an index into another run's value, that run's own text operand comes first. So each run of a
// pair has its own subject.
static lt_code bind_text(lt_binder *b, const lt_syntax *syntax, lt_bound *value) {
    const lt_frame *frame = b->frame;
    const lt_name *theirs =
        syntax->kind == LT_SYNTAX_NAME && frame->indexed_run != frame->run
            ? lt_names_find(&b->compiler->run_names[frame->indexed_run], syntax->text)
            : NULL;
    return theirs && theirs->kind == LT_NAME_TEXT_OPERAND
               ? lt_bind_text_operand(b, theirs, syntax->at, value)
               : lt_bind(b, syntax, value);
}

static lt_code bind_query(lt_binder *b, const lt_syntax *call, lt_text_query *query) {
    const bool is_span = is_named(call, "span");
    LT_TRY(check_arguments(b, call, 2,
                           is_span ? "span(\"text\"), or span(\"text\", 0) for its first occurrence"
                                   : "role(\"user\"), or role(\"user\", -1) for its last message"));
    lt_bound text, number = {LT_BOUND_NUMBER, .number = -1, .integer = true};
    LT_TRY(bind_text(b, call->children.items[0], &text));
    if (text.kind != LT_BOUND_STRING)
        return lt_bind_fail(b, text.at, "%s takes quoted text, or an operand that is text",
                            call->text);
    if (call->children.count > 1)
        LT_TRY(lt_bind(b, call->children.items[1], &number));
    number = lt_spell_out(b, number);
    if (number.kind != LT_BOUND_NUMBER || !number.integer)
        return lt_bind_fail(b, number.at,
                            "the number of the %s must be an integer that is known before the run",
                            is_span ? "occurrence" : "message");
    *query = (lt_text_query){is_span ? LT_FIND_SPAN : LT_FIND_ROLE, text.text,
                             .all = !is_span && call->children.count == 1,
                             .number = (int64_t)number.number};
    return LT_OK;
}

static lt_code bind_search(lt_binder *b, const lt_syntax *call, lt_bound *value) {
    lt_text_query query;
    LT_TRY(bind_query(b, call, &query));
    const int run = b->frame->indexed_run;
    lt_prompt_text *own, *searched;
    LT_TRY(lt_prompt_text_of(b->compiler, b->run, &own)); // The formula is kept under this one.
    LT_TRY(lt_prompt_text_of(b->compiler, run, &searched));
    b->uses_prompt = b->uses_text = true;
    const lt_found_rows *found;
    if (lt_find_rows(b->compiler, searched, query, &found) != LT_OK) {
        if (run != b->run)
            lt_error_context(b->err, "in %s", lt_label_run(b->compiler->plan, run).text);
        return lt_error_locate(b->err, b->frame->source, call->at);
    }
    LT_TRY(make_positions(b, call->at, found->positions.count, value));
    for (int i = 0; i < value->count; i++)
        value->items[i] = bound_position(call->at, found->positions.items[i]);
    value->open_ended = found->open_ended;
    return LT_OK;
}

static lt_code bind_end(lt_binder *b, const lt_syntax *call, lt_bound *value) {
    const bool is_last = is_named(call, "last");
    const char *usage =
        is_last ? "last(span(...)) or last(role(...))" : "first(span(...)) or first(role(...))";
    lt_bound all;
    LT_TRY(check_arguments(b, call, 1, usage));
    LT_TRY(lt_bind(b, call->children.items[0], &all));
    if (all.kind != LT_BOUND_LIST || !all.is_position)
        return lt_bind_fail(b, all.at, "%s is written %s", call->text, usage);
    if (all.count == 0)
        return lt_bind_fail(b, all.at,
                            "that message has no row, since the one token that the run generates "
                            "is never fed back");
    if (is_last && all.open_ended)
        return lt_bind_fail(b, all.at,
                            "the run may stop early, so its last generated row is not known; take "
                            "all the rows and index the result, or give ignore_eos and no stop");
    *value = bound_position(call->at, all.items[is_last ? all.count - 1 : 0].number);
    return LT_OK;
}

lt_code lt_bind_positions(lt_binder *b, const lt_syntax *call, lt_bound *value) {
    return is_named(call, "span") || is_named(call, "role") ? bind_search(b, call, value)
                                                            : bind_end(b, call, value);
}

static bool is_shift(const lt_binder *b, const lt_bound *value) {
    const lt_bound known = lt_spell_out(b, *value);
    return known.kind == LT_BOUND_NUMBER && known.integer && !lt_is_position(&known) &&
           fabs(known.number) <= INT32_MAX;
}

bool lt_shifts_positions(const lt_binder *b, lt_function function, const lt_bound *left,
                         const lt_bound *right) {
    if (lt_is_position(left))
        return (function == LT_FN_ADD || function == LT_FN_SUBTRACT) && is_shift(b, right);
    return lt_is_position(right) && function == LT_FN_ADD && is_shift(b, left);
}

lt_code lt_shift_positions(lt_binder *b, lt_function function, lt_bound *left,
                           const lt_bound *right) {
    const lt_bound positions = lt_is_position(left) ? *left : *right;
    const double amount = lt_spell_out(b, lt_is_position(left) ? *right : *left).number;
    const double shift = function == LT_FN_ADD ? amount : -amount;
    if (positions.kind == LT_BOUND_NUMBER) {
        *left = bound_position(left->at, positions.number + shift);
        return LT_OK;
    }
    LT_TRY(make_positions(b, left->at, positions.count, left));
    for (int i = 0; i < positions.count; i++)
        left->items[i] = bound_position(left->at, positions.items[i].number + shift);
    left->open_ended = positions.open_ended;
    return LT_OK;
}
