// Many clients at once: good, wrong, cancelling and stalled.
// LAYERTAP_TEST_SOAK_SECONDS makes it a long test.
#include "traces.h"

#include <pthread.h>
#include <stdlib.h>

SERVER_SUITE(soak);

enum { CLIENTS = 64, KINDS = 24, SAMPLES = 20, MAX_LATENCIES = 1 << 20 };

static const wire_request *requests[KINDS];
static trace_result alone[KINDS];
static atomic_bool stopping;
static atomic_int good, faults, misbehaved;
static double latencies[MAX_LATENCIES];

static wire_request *request_of_kind(int kind) {
    static const char *const captures[] = {"logits[-1]", "layers.*.layer_output", NULL};
    wire_request *request = make_request(1 + kind % 2, 2 + 3 * kind, kind / 2, captures[kind % 3]);
    if (kind % 4 == 1)
        add_edit(request->runs[0], "layers.1.layer_output[-1:]", "x + v");
    add_operand(request, "v", filled(HIDDEN, (float)kind / 8));
    if (kind % 3 > 0)
        generate(request, 1 + kind % 7);
    return request;
}

static void behave(uint64_t draw) {
    double started = lt_now();
    trace_result got = trace(requests[draw % KINDS]);
    if (!same_results(&got, &alone[draw % KINDS])) {
        fprintf(stderr, "kind %d: %s\n", (int)(draw % KINDS), got.ending.message);
        faults++;
    }
    int index = good++;
    if (index < MAX_LATENCIES)
        latencies[index] = lt_now() - started;
}

static void misbehave(int role, uint64_t draw) {
    if (role == 0) {
        faults +=
            trace(make_request(1, 2, 0, "layers.9.output")).ending.code != LT_INVALID_ARGUMENT;
        poll(NULL, 0, 10);
    } else {
        stream call = start_trace(role == 1 ? requests[draw % KINDS] : bulky_request(8));
        poll(NULL, 0, (int)(draw % (role == 1 ? 20 : 1500)));
        abandon(&call);
    }
    misbehaved++;
}

static void *run_client(void *user) {
    uint64_t number = *(const uint64_t *)user;
    // When many threads connect at once, gRPC 1.51's client can fail one for a stale ENOENT.
    connect_to(server.address, NULL);
    if (call_with_bytes(LT_METHOD_HEALTH_CHECK, "", 0).code == LT_UNAVAILABLE)
        connect_to(server.address, NULL);
    for (uint64_t turn = 0; turn == 0 || !stopping; turn++) {
        uint64_t draw = lt_mix(number << 32 | turn);
        if (number % 8 < 3)
            misbehave((int)(number % 8), draw);
        else
            behave(draw);
        lt_arena_free(&arena);
    }
    disconnect();
    return NULL;
}

static int by_size(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(double seconds, const double *resident) {
    size_t count = (size_t)lt_min(good, MAX_LATENCIES);
    qsort(latencies, count, sizeof *latencies, by_size);
    fprintf(stderr,
            "%d good requests and %d others in %.0f s; median %.0f ms, 99%% %.0f ms\nMiB:", good,
            misbehaved, seconds, 1e3 * latencies[count / 2], 1e3 * latencies[count * 99 / 100]);
    for (int i = 0; i < SAMPLES; i++)
        fprintf(stderr, " %.0f", resident[i] / (1 << 20));
    fputc('\n', stderr);
}

Test(soak, every_good_result_equals_its_solo_run) {
    const char *asked = getenv("LAYERTAP_TEST_SOAK_SECONDS");
    double seconds = asked ? strtod(asked, NULL) : 2, resident[SAMPLES], peaks[2] = {0};
    serve(LT_FLAGS("--max-active-requests", "48", "--max-unsent-bytes", "1MiB", "--cache-bytes",
                   "8MiB"));
    for (int kind = 0; kind < KINDS; kind++)
        alone[kind] = good_trace(requests[kind] = request_of_kind(kind));
    pthread_t threads[CLIENTS];
    uint64_t numbers[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        numbers[i] = (uint64_t)i;
        cr_assert_eq(pthread_create(&threads[i], NULL, run_client, &numbers[i]), 0);
    }
    for (int i = 0; i < SAMPLES; i++) {
        poll(NULL, 0, (int)(1000 * seconds / SAMPLES));
        resident[i] = metric("process_resident_memory_bytes");
        if (resident[i] > peaks[2 * i / SAMPLES])
            peaks[2 * i / SAMPLES] = resident[i];
    }
    stopping = true;
    for (int i = 0; i < CLIENTS; i++)
        pthread_join(threads[i], NULL);
    cr_assert(faults == 0 && good > 0 && misbehaved > 0);
    assert_idle();
    if (asked) {
        report(seconds, resident);
        cr_assert_lt(peaks[1], 1.2 * peaks[0], "memory did not level off");
    }
}
