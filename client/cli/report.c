#include "cli/report.h"

#include "base/util.h"
#include "cli/formats/npy.h"
#include "cli/formats/output.h"
#include "cli/formats/safetensors.h"
#include "cli/formats/text.h"
#include "cli/show/json.h"
#include "cli/show/terminal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ELEMENTS_SHOWN = 5, SHOWN_WHOLE = 10, TOKENS_SHOWN = 48, LABEL_WIDTH = 60 };

// Where a path chooses its blocks: at the ".3" of "layers.3", the ".*" of "h.*", or a bracket.
static const char *find_blocks(const char *path) {
    for (const char *at = path; (at = strpbrk(at, ".[")); at++)
        if (*at == '[' || strspn(at + 1, "*-0123456789") > 0)
            return at;
    return NULL;
}

// What follows ".*", "[2:5]" or "[[0, 7]]". NULL where one block is chosen.
static const char *after_wildcard(const char *blocks) {
    if (*blocks == '.')
        return blocks[1] == '*' ? blocks + 2 : NULL;
    const char *close = strchr(blocks, ']');
    if (!close || strpbrk(blocks + 1, "[:*]") == close)
        return NULL;
    return close + strspn(close, "] ");
}

const char *lt_value_label(const layertap_run_result *run, const layertap_value *value) {
    bool in_block = strncmp(value->path, "layers.", strlen("layers.")) == 0;
    const char *blocks = in_block ? find_blocks(value->name) : NULL;
    const char *rest = blocks ? after_wildcard(blocks) : NULL;
    if (rest)
        return LT_FORMAT("%.*s.%ld%s", (int)(blocks - value->name), value->name,
                         strtol(value->path + strlen("layers."), NULL, 10), rest);
    if (layertap_find_value(run, value->name, NULL))
        return value->name;
    return LT_FORMAT("%s/%s", value->name, value->path);
}

static const char *run_label(const lt_report *report, size_t run) {
    const char *name = report->run_names.items[run];
    return *name ? name : LT_FORMAT("%zu", run);
}

void lt_report_prompt(const lt_report *report, size_t run) {
    const layertap_tokens *prompt = report->result->runs[run]->prompt;
    if (lt_report_runs(report) > 1)
        printf("%srun %s%s, ", LT_BOLD, lt_escaped(run_label(report, run), LT_AS_LINE), LT_PLAIN);
    printf("%s:", lt_counted((int64_t)prompt->count, "token"));
    for (size_t i = 0; i < prompt->count; i++) {
        if (i == TOKENS_SHOWN / 2 && prompt->count > TOKENS_SHOWN) {
            printf(" ...");
            i = prompt->count - TOKENS_SHOWN / 2;
        }
        if (prompt->pieces)
            printf(" %s", lt_escaped(prompt->pieces[i], LT_AS_QUOTED));
        else
            printf(" %d", prompt->ids[i]);
    }
    putchar('\n');
}

static bool is_decoded(const lt_report *report, const layertap_value *value) {
    return value->dtype == LAYERTAP_INT32 && !value->reduced_over &&
           lt_given(report->args, LT_FLAG_DECODE);
}

static lt_code first_elements(const lt_report *report, const layertap_value *value,
                              const char **text, lt_error *err) {
    size_t count = layertap_value_count(value);
    size_t shown = count <= SHOWN_WHOLE ? count : ELEMENTS_SHOWN;
    bool integers = value->dtype == LAYERTAP_INT32;
    const char *const *names = NULL;
    if (shown > 0 && is_decoded(report, value))
        LT_TRY(lt_session_name_tokens(report->session, value->data, shown, &names, err));
    lt_buffer line = {0};
    for (size_t i = 0; i < shown; i++) {
        if (names)
            lt_buffer_format(&line, "%s ", lt_escaped(names[i], LT_AS_QUOTED));
        else
            lt_buffer_format(&line, "%.*g ", integers ? 10 : 4, layertap_value_at(value, i));
    }
    lt_buffer_format(&line, "%s", shown < count ? "..." : "");
    *text = lt_buffer_keep(&line);
    return LT_OK;
}

// The mean and the Euclidean norm of all elements.
static void summarise(const layertap_value *value, const char **mean, const char **norm) {
    size_t count = layertap_value_count(value);
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double element = layertap_value_at(value, i);
        sum += element;
        squares += element * element;
    }
    bool telling = count > 1 && value->dtype != LAYERTAP_INT32;
    *mean = telling ? LT_FORMAT("%.4g", sum / (double)count) : "";
    *norm = telling ? LT_FORMAT("%.5g", sqrt(squares)) : "";
}

lt_code lt_report_values(const lt_report *report, size_t run_index, lt_error *err) {
    const layertap_run_result *run = report->result->runs[run_index];
    if (run->value_count == 0)
        return LT_OK;
    lt_table table = {"lllrrl"};
    LT_TABLE_ROW(&table, "value", "type", "shape", "mean", "norm", "elements");
    for (size_t i = 0; i < run->value_count; i++) {
        const layertap_value *value = run->values[i];
        const char *label = lt_escaped(lt_value_label(run, value), LT_AS_LINE);
        const char *mean, *norm, *elements;
        summarise(value, &mean, &norm);
        LT_TRY(first_elements(report, value, &elements, err));
        LT_TABLE_ROW(&table,
                     lt_fitted(label, (int)lt_min(lt_text_width(label), LABEL_WIDTH), false),
                     layertap_dtype_name(value->dtype), lt_format_shape(value->rank, value->shape),
                     mean, norm, elements);
    }
    putchar('\n');
    lt_table_print(&table);
    return LT_OK;
}

// The reduced values, as if they were those of the only run.
static lt_report of_reduced(const lt_report *report) {
    layertap_result *result = LT_MAKE(layertap_result, 1);
    *result = (layertap_result){1, &report->result->reduced, report->result->usage};
    lt_report reduced = {report->args, report->session, .result = result};
    *LT_APPEND(&reduced.run_names) = "";
    return reduced;
}

lt_code lt_report_reduced(const lt_report *report, lt_error *err) {
    lt_report reduced = of_reduced(report);
    if (report->result->reduced->value_count > 0)
        printf("reduced, from %s\n", lt_counted((int64_t)lt_report_runs(report), "run"));
    return lt_report_values(&reduced, 0, err);
}

static const char *tensor_name(const lt_report *report, size_t run, const layertap_value *value) {
    const char *label = lt_value_label(report->result->runs[run], value);
    return lt_report_runs(report) > 1 ? LT_FORMAT("%s/%s", run_label(report, run), label) : label;
}

// The tokens of all the decoded values, end to end. They are fetched first, so that a failure
// leaves no half of a line of JSON.
static lt_code decode_values(const lt_report *report, lt_strings *tokens, lt_error *err) {
    for (size_t r = 0; r < lt_report_runs(report); r++) {
        const layertap_run_result *run = report->result->runs[r];
        for (size_t i = 0; run->finish->reason != LAYERTAP_FINISH_ERROR && i < run->value_count;
             i++) {
            const layertap_value *value = run->values[i];
            size_t count = is_decoded(report, value) ? layertap_value_count(value) : 0;
            const char *const *names = NULL;
            if (count > 0)
                LT_TRY(lt_session_name_tokens(report->session, value->data, count, &names, err));
            for (size_t at = 0; at < count; at++)
                *LT_APPEND(tokens) = names[at];
        }
    }
    return LT_OK;
}

// Moves `tokens` past those of the value.
static void put_value(lt_json_out *out, const lt_report *report, size_t run,
                      const layertap_value *value, const char ***tokens) {
    lt_put_value_head(out, value);
    lt_put_string(out, "key", tensor_name(report, run, value));
    if (value->reduced_over)
        lt_put_integer(out, "count", (int64_t)value->reduced_over);
    if (!lt_given(report->args, LT_FLAG_OUT))
        lt_put_data(out, "data", value);
    if (*tokens && is_decoded(report, value)) {
        lt_put_labels(out, "tokens", value, *tokens);
        *tokens += layertap_value_count(value);
    }
    lt_put_close(out, '}');
}

static void put_generation(lt_json_out *out, const layertap_run_result *run) {
    lt_put_string(out, "text", run->text);
    lt_put_string(out, "seed", LT_FORMAT("%llu", (unsigned long long)run->finish->seed));
    lt_put_open(out, "tokens", '[');
    for (size_t i = 0; i < run->token_count; i++) {
        lt_put_open(out, NULL, '{');
        lt_put_integer(out, "id", run->tokens[i]->id);
        lt_put_string(out, "text", run->tokens[i]->text);
        lt_put_float(out, "logprob", run->tokens[i]->logprob);
        lt_put_close(out, '}');
    }
    lt_put_close(out, ']');
}

static void put_run(lt_json_out *out, const lt_report *report, size_t index, const char ***tokens) {
    static const char *const REASONS[] = {"unknown", "prompt", "length", "eos", "stop", "error"};
    const layertap_run_result *run = report->result->runs[index];
    unsigned reason = run->finish->reason;
    lt_put_open(out, NULL, '{');
    lt_put_string(out, "name", report->run_names.items[index]);
    lt_put_open(out, "prompt", '{');
    lt_put_tokens(out, run->prompt);
    lt_put_close(out, '}');
    lt_put_string(out, "finish", REASONS[reason < LT_COUNT(REASONS) ? reason : 0]);
    if (reason == LAYERTAP_FINISH_ERROR)
        lt_put_string(out, "error", run->finish->error);
    if (run->token_count > 0)
        put_generation(out, run);
    lt_put_open(out, "values", '[');
    for (size_t i = 0; reason != LAYERTAP_FINISH_ERROR && i < run->value_count; i++)
        put_value(out, report, index, run->values[i], tokens);
    lt_put_close(out, ']');
    lt_put_close(out, '}');
}

lt_code lt_report_json(const lt_report *report, lt_error *err) {
    lt_strings decoded = {0};
    LT_TRY(decode_values(report, &decoded, err));
    const char **tokens = decoded.items;
    lt_json_out out = {stdout};
    lt_put_open(&out, NULL, '{');
    lt_put_string(&out, "fingerprint", report->result->fingerprint);
    lt_put_open(&out, "runs", '[');
    for (size_t run = 0; run < lt_report_runs(report); run++)
        put_run(&out, report, run, &tokens);
    lt_put_close(&out, ']');
    lt_report reduced = of_reduced(report);
    lt_put_open(&out, "reduced", '[');
    for (size_t i = 0; i < report->result->reduced->value_count; i++)
        put_value(&out, &reduced, 0, report->result->reduced->values[i], &(const char **){NULL});
    lt_put_close(&out, ']');
    lt_put_open(&out, "usage", '{');
    lt_put_integer(&out, "block_rows", (int64_t)report->result->usage->block_rows);
    lt_put_float(&out, "queue_seconds", (float)report->result->usage->queue_seconds);
    lt_put_float(&out, "compute_seconds", (float)report->result->usage->compute_seconds);
    lt_put_close(&out, '}');
    lt_put_close(&out, '}');
    return LT_OK;
}

// Each run's tokens, as JSON, so that a file's rows can be read without the command that made it.
static const char *runs_note(const lt_report *report) {
    lt_json_text text;
    lt_json_out *out = lt_json_text_begin(&text);
    lt_put_open(out, NULL, '[');
    for (size_t i = 0; i < lt_report_runs(report); i++) {
        const layertap_run_result *run = report->result->runs[i];
        lt_put_open(out, NULL, '{');
        lt_put_string(out, "name", run_label(report, i));
        lt_put_tokens(out, run->prompt);
        if (run->token_count > 0)
            put_generation(out, run);
        lt_put_close(out, '}');
    }
    lt_put_close(out, ']');
    return lt_json_text_end(&text);
}

// One value as it is, or the blocks and runs of one capture along new first axes.
static lt_code write_npy(const lt_report *report, const lt_arrays *arrays, FILE *file,
                         lt_error *err) {
    const layertap_result *result = report->result;
    const layertap_run_result *first = result->runs[0];
    bool alike = (size_t)arrays->count == lt_report_runs(report) * first->value_count;
    for (size_t run = 0; run < lt_report_runs(report); run++) {
        alike &= result->runs[run]->value_count == first->value_count;
        for (size_t i = 0; alike && i < first->value_count; i++)
            alike = strcmp(result->runs[run]->values[i]->name, first->values[0]->name) == 0;
    }
    if (!alike)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "a .npy file holds one capture, and there are several; write .safetensors");
    lt_array *runs = LT_MAKE(lt_array, lt_report_runs(report));
    for (size_t run = 0; run < lt_report_runs(report); run++) {
        const lt_array *blocks = arrays->items + run * first->value_count;
        runs[run] = blocks[0];
        if (first->value_count > 1 &&
            lt_array_stack(blocks, (int)first->value_count, &runs[run], err) != LT_OK)
            return lt_error_context(err, "write .safetensors, since .npy needs one shape");
    }
    if (lt_report_runs(report) > 1 &&
        lt_array_stack(runs, (int)lt_report_runs(report), runs, err) != LT_OK)
        return lt_error_context(err, "write .safetensors, since .npy needs one shape");
    lt_npy_write(file, runs);
    return LT_OK;
}

static lt_code add_arrays(const lt_report *report, lt_arrays *arrays, lt_error *err) {
    for (size_t r = 0; r < lt_report_runs(report); r++) {
        const layertap_run_result *run = report->result->runs[r];
        for (size_t i = 0; i < run->value_count; i++)
            LT_TRY(lt_array_from_value(run->values[i], tensor_name(report, r, run->values[i]),
                                       LT_APPEND(arrays), err));
    }
    return LT_OK;
}

lt_code lt_report_write(const lt_report *report, lt_error *err) {
    const char *path = lt_flag_text(report->args, LT_FLAG_OUT, NULL);
    if (!path)
        return LT_OK;
    lt_arrays arrays = {0};
    lt_report reduced = of_reduced(report);
    LT_TRY(add_arrays(report, &arrays, err));
    const lt_report *stacked = arrays.count > 0 ? report : &reduced;
    LT_TRY(add_arrays(&reduced, &arrays, err));
    if (arrays.count == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "there is nothing for %s; add --capture", path);
    LT_TRY(lt_session_describe(report->session, err));
    const layertap_description *model = report->session->model;
    // clang-format off
    const char *metadata[] = {
        "layertap_format", "trace/1",
        "model", model->model,
        "revision", model->revision,
        "fingerprint", model->fingerprint,
        "quantisation", lt_quantisation_of(model),
        "runs", runs_note(report),
        NULL};
    // clang-format on
    lt_output output;
    LT_TRY(lt_output_open(path, &output, err));
    lt_code code =
        lt_has_extension(path, ".npy")
            ? write_npy(stacked, &arrays, output.file, err)
            : lt_safetensors_write(output.file, arrays.items, arrays.count, metadata, err);
    LT_TRY(lt_output_close(&output, code, err));
    if (!lt_given(report->args, LT_FLAG_JSON))
        printf("\nwrote %s to %s\n", lt_counted(arrays.count, "value"),
               lt_escaped(path, LT_AS_LINE));
    return LT_OK;
}
