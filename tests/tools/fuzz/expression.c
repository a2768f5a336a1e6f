// Takes a path, a line break and an expression, as a capture and as an edit. Each is refused with a
// message, or else runs to its end.
#include "base/utf8.h"
#include "ops/tensor.h"
#include "runtime/engine.h"

#include <semaphore.h>
#include <stdlib.h>

static lt_engine *engine;
static sem_t woken;

static void require(bool condition) {
    if (!condition)
        abort();
}

static void open_engine(void) {
    lt_limits limits = LT_DEFAULT_LIMITS;
    limits.max_expression_memory = 1 << 22;
    limits.max_expression_work = 1 << 22;
    limits.max_burst_work = 1 << 15;
    const lt_engine_options options = {.folder = LT_SOURCE_DIR "/tests/fixtures/llama",
                                       .device = "reference",
                                       .max_step_rows = 2,
                                       .cache_bytes = 1 << 20,
                                       .limits = &limits};
    lt_error err;
    require(lt_engine_open(&options, &engine, &err) == LT_OK && sem_init(&woken, 0, 0) == 0);
}

static void wake(void *unused) {
    (void)unused;
    sem_post(&woken);
}

static void run_to_the_end(lt_job *job) {
    lt_job_start(job, wake, NULL);
    for (bool over = false; !over;) {
        lt_event *event = lt_job_next(job);
        if (!event) {
            sem_wait(&woken);
            continue;
        }
        over = event->kind == LT_EVENT_END;
        require(!over || event->end.code == LT_OK);
        // These are the words of the runtime's own broken promises.
        require(event->kind != LT_EVENT_FINISH ||
                !(strstr(event->finish.error, "was not kept") ||
                  strstr(event->finish.error, "not there in time")));
        lt_job_drop(job, event);
    }
    lt_job_free(job);
}

static void try_tap(const lt_tap_spec *tap, bool edit) {
    static const float numbers[64] = {1, -2, 3, 0.5F};
    static const int32_t other_tokens[] = {1, 2, 4}, picks[] = {2, 0};
    const lt_operand_spec operands[] = {
        {"v", LT_F32, LT_SHAPE(32), numbers, 32 * sizeof(float)},
        {"w", LT_F32, LT_SHAPE(32, 2), numbers, sizeof numbers},
        {"i", LT_I32, LT_SHAPE(2), picks, sizeof picks},
    };
    const lt_tap_spec metric = {"", "logits[-1, 1]", "m"};
    const lt_generation_spec generation = {.max_new_tokens = 2};
    const lt_text_operand_spec text_operand = {"s", "#"};
    const lt_message_spec messages[] = {{"user", {0, 1}},
                                        {"tool", .unavailable = "it is lost"},
                                        {"assistant", {1, 2}},
                                        {"user", {2, 3}}};
    const lt_run_spec runs[] = {
        {"a", "!\"#", .messages = messages, .message_count = 4, .edits = tap, .captures = tap,
         .edit_count = edit, .capture_count = !edit,
         .generation = strlen(tap->expr) % 2 ? &generation : NULL},
        {"b", .tokens = other_tokens, .token_count = 3},
    };
    const lt_request request = {runs,
                                2,
                                .captures = &metric,
                                .capture_count = 1,
                                .operands = operands,
                                .operand_count = 3,
                                .text_operands = &text_operand,
                                .text_operand_count = 1};
    lt_job *job;
    lt_error err;
    if (lt_job_prepare(engine, &request, &job, &err) == LT_OK)
        run_to_the_end(job);
    else
        require(err.code != LT_INTERNAL && err.message[0] &&
                lt_utf8_valid(err.message, strlen(err.message)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    if (!engine)
        open_engine();
    char *path = strndup((const char *)data, bytes), *line_break = path ? strchr(path, '\n') : NULL;
    if (path && lt_utf8_valid(path, strlen(path))) {
        if (line_break)
            *line_break = '\0';
        const lt_tap_spec tap = {path, line_break ? line_break + 1 : "", "t"};
        try_tap(&tap, false);
        try_tap(&tap, true);
    }
    free(path);
    return 0;
}
