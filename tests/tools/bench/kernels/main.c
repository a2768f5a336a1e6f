// Times the CPU kernels against this machine's ceilings. docs/cpu.md describes the output.
#include "ceilings.h"
#include "workloads.h"

#include "base/machine.h"
#include "base/util.h"
#include "cpu/cpu.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char USAGE[] =
    "usage: bench-kernels [--json] [--ceilings] [--unchecked] [--threads N] [--instructions SET]\n"
    "                     [PREFIX...]\n"
    "Times the workloads whose names start with a PREFIX, or all of them.\n"
    "  --ceilings   measure the machine's ceilings and nothing else\n"
    "  --unchecked  do not first hold each result against the reference kernels'\n";

enum { MOST_ROUNDS = 200, CHECKED_ROWS = 4 };
static const double SECONDS_EACH = 0.5;

typedef struct {
    int json, ceilings_only, unchecked;
    lt_cpu_options cpu;
    char **prefixes;
} settings;

typedef struct {
    double operations, bytes;
} rates;

// The first rows of a workload's result. Those of a product do not depend on the others.
static lt_tensor first_rows(bench *state) {
    state->load->run(state, 0);
    lt_tensor all = state->outputs[0];
    if (lt_failed(state->ctx))
        return all;
    return lt_clone(state->ctx, lt_slice(all, 0, 0, lt_min(all.shape[0], CHECKED_ROWS), 1), LT_F32);
}

static void check(bench *tuned, lt_backend *reference) {
    lt_context ctx = {.backend = reference};
    workload load = *tuned->load;
    bool attends = lt_present(&tuned->attending.rows);
    if (!attends && tuned->operations > 0)
        load.rows = lt_min(load.rows, CHECKED_ROWS);
    bench plain = {&ctx, &load, 1};
    load.prepare(&plain);
    if (attends && load.rows > CHECKED_ROWS) {
        plain.attending.rows.shape[0] = CHECKED_ROWS * (int64_t)sizeof(lt_key_row);
        plain.inputs[0].shape[0] = plain.outputs[0].shape[0] = CHECKED_ROWS;
    }
    lt_tensor expected = first_rows(&plain), got = first_rows(tuned);
    if (lt_failed(&ctx))
        tuned->ctx->error = ctx.error;
    for (int64_t i = 0; !lt_failed(tuned->ctx) && i < lt_elements(&expected); i++) {
        float want = ((float *)lt_data(&expected))[i], have = ((float *)lt_data(&got))[i];
        if (!(fabsf(want - have) <= 1e-3F))
            lt_context_fail(tuned->ctx, LT_INTERNAL, "gives %g where the reference gives %g", have,
                            want);
    }
    lt_context_free(&ctx);
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// For one block, in the median round. A round goes through every block's memory, as a step does.
static double time_workload(bench *state) {
    double rounds[MOST_ROUNDS], deadline = lt_now() + SECONDS_EACH;
    int count = 0;
    while (count < 3 || (count < MOST_ROUNDS && lt_now() < deadline)) {
        double start = lt_now();
        for (int block = 0; block < state->blocks; block++) {
            lt_scope scope = lt_scope_open(state->ctx);
            state->load->run(state, block);
            lt_scope_close(state->ctx, scope);
        }
        rounds[count++] = (lt_now() - start) / state->blocks;
    }
    qsort(rounds, (size_t)count, sizeof *rounds, by_size);
    return rounds[count / 2];
}

static void report(const settings *asked, const bench *state, double seconds, rates ceilings) {
    static const char *separator = "";
    rates reached = {state->operations / seconds, state->bytes / seconds};
    if (asked->json) {
        printf("%s\n  {\"name\": \"%s\", \"seconds\": %.4g, \"flops\": %.4g, "
               "\"bytes_per_second\": %.4g}",
               separator, state->load->name, seconds, reached.operations, reached.bytes);
        separator = ",";
        return;
    }
    printf("%-24s %10.1f us", state->load->name, 1e6 * seconds);
    if (reached.bytes > 0)
        printf(" %7.1f GB/s %3.0f%%", 1e-9 * reached.bytes, 100 * reached.bytes / ceilings.bytes);
    if (reached.operations > 0)
        printf(" %7.1f GFLOP/s %3.0f%%", 1e-9 * reached.operations,
               100 * reached.operations / ceilings.operations);
    printf("\n");
}

static bool is_asked_for(const settings *asked, const char *name) {
    bool found = !asked->prefixes[0];
    for (char **prefix = asked->prefixes; *prefix; prefix++)
        found |= strncmp(name, *prefix, strlen(*prefix)) == 0;
    return found && !asked->ceilings_only;
}

static lt_code measure_ceilings(const settings *asked, const char *device, rates *ceilings,
                                lt_error *err) {
    int threads = asked->cpu.threads;
    lt_threads *pool;
    LT_TRY(lt_threads_open(threads, &pool, err));
    *ceilings = (rates){arithmetic_ceiling(pool, threads, asked->cpu.instructions),
                        memory_ceiling(pool, threads)};
    lt_threads_close(pool);
    if (ceilings->bytes == 0)
        return lt_fail_memory(err);
    if (asked->json)
        printf("{\"device\": \"%s\", \"threads\": %d, \"flops\": %.4g, \"bytes_per_second\": %.4g, "
               "\"kernels\": [",
               device, threads, ceilings->operations, ceilings->bytes);
    else
        printf("%s: at most %.1f GB/s and %.1f GFLOP/s\n", device, 1e-9 * ceilings->bytes,
               1e-9 * ceilings->operations);
    return LT_OK;
}

static lt_code run_all(const settings *asked, lt_backend *tuned, lt_backend *reference,
                       lt_error *err) {
    rates ceilings;
    LT_TRY(measure_ceilings(asked, tuned->detail, &ceilings, err));
    for (const workload *load = WORKLOADS; load < WORKLOADS + WORKLOAD_COUNT; load++) {
        if (!is_asked_for(asked, load->name))
            continue;
        lt_context ctx = {.backend = tuned};
        bench state = {&ctx, load, BLOCKS};
        load->prepare(&state);
        if (!asked->unchecked && !lt_failed(&ctx))
            check(&state, reference);
        double seconds = lt_failed(&ctx) ? 0 : time_workload(&state);
        *err = ctx.error;
        lt_context_free(&ctx);
        if (err->code)
            return lt_error_context(err, "%s", load->name);
        report(asked, &state, seconds, ceilings);
    }
    if (asked->json)
        printf("]}\n");
    return LT_OK;
}

int main(int count, char **arguments) {
    settings asked = {.cpu = {lt_usable_cpus(), lt_cpu_instructions(0)}};
    const struct option options[] = {
        {"json", no_argument, &asked.json, 1},
        {"ceilings", no_argument, &asked.ceilings_only, 1},
        {"unchecked", no_argument, &asked.unchecked, 1},
        {"threads", required_argument, NULL, 't'},
        {"instructions", required_argument, NULL, 'i'},
        {0},
    };
    for (int option; (option = getopt_long(count, arguments, "", options, NULL)) != -1;) {
        if (option == 't') {
            asked.cpu.threads = (int)strtol(optarg, NULL, 10);
        } else if (option == 'i') {
            asked.cpu.instructions = optarg;
        } else if (option != 0) {
            fputs(USAGE, stderr);
            return 2;
        }
    }
    asked.prefixes = arguments + optind;

    lt_error err = {0};
    lt_backend *tuned = NULL, *reference = NULL;
    if (lt_cpu_open(&asked.cpu, &tuned, &err) || lt_reference_open(&reference, &err) ||
        run_all(&asked, tuned, reference, &err))
        fprintf(stderr, "bench-kernels: %s\n", err.message);
    if (tuned)
        tuned->close(tuned);
    if (reference)
        reference->close(reference);
    return err.code != LT_OK;
}
