#include "cli/dry_run.h"

#include "cli/formats/array.h"
#include "cli/report.h"
#include "cli/show/json.h"
#include "cli/show/terminal.h"

enum { RUNS_SHOWN = 4 };

typedef struct {
    int64_t tokens, values, bytes;
} totals;

static int64_t planned_bytes(const layertap_value *value) {
    return layertap_tensor_bytes(value->dtype, LAYERTAP_SCALES_IN_ROWS, value->rank, value->shape);
}

static void put_values(lt_json_out *out, const char *key, const layertap_run_result *run) {
    lt_put_open(out, key, '[');
    for (size_t i = 0; i < run->value_count; i++) {
        lt_put_value_head(out, run->values[i]);
        lt_put_integer(out, "bytes", planned_bytes(run->values[i]));
        lt_put_close(out, '}');
    }
    lt_put_close(out, ']');
}

static void print_json(const layertap_result *result, totals all) {
    lt_json_out out = {stdout};
    lt_put_open(&out, NULL, '{');
    lt_put_open(&out, "runs", '[');
    for (size_t r = 0; r < result->run_count; r++) {
        const layertap_run_result *run = result->runs[r];
        lt_put_open(&out, NULL, '{');
        lt_put_integer(&out, "tokens", (int64_t)run->prompt->count);
        put_values(&out, "values", run);
        lt_put_close(&out, '}');
    }
    lt_put_close(&out, ']');
    put_values(&out, "reduced", result->reduced);
    lt_put_integer(&out, "tokens", all.tokens);
    lt_put_integer(&out, "bytes", all.bytes);
    lt_put_close(&out, '}');
}

static void add_rows(lt_table *table, const char *label, const layertap_run_result *run) {
    for (size_t i = 0; i < run->value_count; i++) {
        const layertap_value *value = run->values[i];
        LT_TABLE_ROW(table, label, lt_escaped(lt_value_label(run, value), LT_AS_LINE),
                     layertap_dtype_name(value->dtype), lt_format_shape(value->rank, value->shape),
                     LT_FORMAT("%lld", (long long)planned_bytes(value)));
    }
}

static void print_table(const layertap_result *result, totals all) {
    lt_table table = {"rlllr"};
    LT_TABLE_ROW(&table, "run", "value", "type", "shape", "bytes");
    for (size_t r = 0; r < result->run_count && r < RUNS_SHOWN; r++)
        add_rows(&table, LT_FORMAT("%zu", r), result->runs[r]);
    add_rows(&table, "reduced", result->reduced);
    if (all.values > 0) {
        lt_table_print(&table);
        puts(result->run_count > RUNS_SHOWN && all.values > (int64_t)result->reduced->value_count
                 ? "...\n"
                 : "");
    }
    printf("%s with %s would return %s, %s. %sNothing was run.%s\n",
           lt_counted((int64_t)result->run_count, "run"), lt_counted(all.tokens, "prompt token"),
           lt_counted(all.values, "value"), lt_size_text((double)all.bytes), LT_BOLD, LT_PLAIN);
}

// The runs of all the requests, as one result. Only a lone request may have reductions.
static lt_code plan(const lt_session *session, layertap_request *const *requests, int count,
                    layertap_result *joined, lt_error *err) {
    LT_LIST(const layertap_run_result *) runs = {0};
    for (int i = 0; i < count; i++) {
        layertap_request_set_dry_run(requests[i], true);
        const layertap_result *result;
        LT_TRY(lt_session_trace(session, requests[i], &result, err));
        for (size_t r = 0; r < result->run_count; r++)
            *LT_APPEND(&runs) = result->runs[r];
        *joined = (layertap_result){(size_t)runs.count, runs.items, .reduced = result->reduced};
    }
    return LT_OK;
}

lt_code lt_dry_run(const lt_args *args, const lt_session *session, layertap_request *request,
                   lt_error *err) {
    return lt_dry_run_all(args, session, &request, 1, err);
}

lt_code lt_dry_run_all(const lt_args *args, const lt_session *session,
                       layertap_request *const *requests, int count, lt_error *err) {
    layertap_result *result = LT_MAKE(layertap_result, 1);
    LT_TRY(plan(session, requests, count, result, err));
    totals all = {0};
    for (size_t r = 0; r <= result->run_count; r++) {
        const layertap_run_result *run = r < result->run_count ? result->runs[r] : result->reduced;
        all.tokens += (int64_t)run->prompt->count;
        all.values += (int64_t)run->value_count;
        for (size_t i = 0; i < run->value_count; i++)
            all.bytes += planned_bytes(run->values[i]);
    }
    (lt_given(args, LT_FLAG_JSON) ? print_json : print_table)(result, all);
    return LT_OK;
}
