#include "cli/dry_run.h"

#include "cli/formats/array.h"
#include "cli/report.h"
#include "cli/show/amounts.h"
#include "cli/show/columns.h"
#include "cli/show/escape.h"
#include "cli/show/json.h"
#include "cli/show/terminal.h"

enum { RUNS_SHOWN = 4 };

typedef struct {
    int64_t tokens, values, bytes;
} totals;

static int64_t planned_bytes(const layertap_value *value) {
    return layertap_tensor_bytes(value->dtype, LAYERTAP_SCALES_IN_ROWS, value->rank, value->shape);
}

static void put_values(cli_json_out *out, const char *key, const layertap_run_result *run) {
    cli_put_open(out, key, '[');
    for (size_t i = 0; i < run->value_count; i++) {
        cli_put_value_head(out, run->values[i]);
        cli_put_integer(out, "bytes", planned_bytes(run->values[i]));
        cli_put_close(out, '}');
    }
    cli_put_close(out, ']');
}

static void print_json(const layertap_result *result, totals all) {
    cli_json_out out = {stdout};
    cli_put_open(&out, NULL, '{');
    cli_put_open(&out, "runs", '[');
    for (size_t r = 0; r < result->run_count; r++) {
        const layertap_run_result *run = result->runs[r];
        cli_put_open(&out, NULL, '{');
        cli_put_integer(&out, "tokens", (int64_t)run->prompt->count);
        put_values(&out, "values", run);
        cli_put_close(&out, '}');
    }
    cli_put_close(&out, ']');
    put_values(&out, "reduced", result->reduced);
    cli_put_integer(&out, "tokens", all.tokens);
    cli_put_integer(&out, "bytes", all.bytes);
    cli_put_close(&out, '}');
}

static void add_rows(cli_table *table, const char *label, const layertap_run_result *run) {
    for (size_t i = 0; i < run->value_count; i++) {
        const layertap_value *value = run->values[i];
        CLI_TABLE_ROW(table, label, cli_escaped(cli_value_label(run, value), CLI_AS_LINE),
                      layertap_dtype_name(value->dtype),
                      cli_format_shape(value->rank, value->shape),
                      CLI_FORMAT("%lld", (long long)planned_bytes(value)));
    }
}

static void print_table(const layertap_result *result, totals all) {
    cli_table table = {"rlllr"};
    CLI_TABLE_ROW(&table, "run", "value", "type", "shape", "bytes");
    for (size_t r = 0; r < result->run_count && r < RUNS_SHOWN; r++)
        add_rows(&table, CLI_FORMAT("%zu", r), result->runs[r]);
    add_rows(&table, "reduced", result->reduced);
    if (all.values > 0) {
        cli_table_print(&table);
        puts(result->run_count > RUNS_SHOWN && all.values > (int64_t)result->reduced->value_count
                 ? "...\n"
                 : "");
    }
    printf("%s with %s would return %s, %s. %sNothing was run.%s\n",
           cli_counted((int64_t)result->run_count, "run"), cli_counted(all.tokens, "prompt token"),
           cli_counted(all.values, "value"), cli_size_text((double)all.bytes), CLI_BOLD, CLI_PLAIN);
}

// The runs of all the requests, as one result. Only a lone request may have reductions.
static lt_code plan(const cli_session *session, layertap_request *const *requests, int count,
                    layertap_result *joined, lt_error *err) {
    LT_LIST(const layertap_run_result *) runs = {0};
    for (int i = 0; i < count; i++) {
        layertap_request_set_dry_run(requests[i], true);
        const layertap_result *result;
        LT_TRY(cli_session_trace(session, requests[i], &result, err));
        for (size_t r = 0; r < result->run_count; r++)
            *CLI_APPEND(&runs) = result->runs[r];
        *joined = (layertap_result){(size_t)runs.count, runs.items, .reduced = result->reduced};
    }
    return LT_OK;
}

lt_code cli_dry_run(const cli_args *args, const cli_session *session, layertap_request *request,
                    lt_error *err) {
    return cli_dry_run_all(args, session, &request, 1, err);
}

lt_code cli_dry_run_all(const cli_args *args, const cli_session *session,
                        layertap_request *const *requests, int count, lt_error *err) {
    layertap_result *result = CLI_MAKE(layertap_result, 1);
    LT_TRY(plan(session, requests, count, result, err));
    totals all = {0};
    for (size_t r = 0; r <= result->run_count; r++) {
        const layertap_run_result *run = r < result->run_count ? result->runs[r] : result->reduced;
        all.tokens += (int64_t)run->prompt->count;
        all.values += (int64_t)run->value_count;
        for (size_t i = 0; i < run->value_count; i++)
            all.bytes += planned_bytes(run->values[i]);
    }
    (cli_given(args, CLI_FLAG_JSON) ? print_json : print_table)(result, all);
    return LT_OK;
}
