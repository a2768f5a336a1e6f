#include "runtime/step/graphs.h"

#include "runtime/step/hooks.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_GRAPHS = 64 };

typedef struct {
    lt_step_shape shape;
    uint64_t last_used; // 0 in a free entry
    void *graph;
    bool unrecordable;
} entry;

struct lt_graph_cache {
    entry entries[MOST_GRAPHS];
    uint64_t clock;
    uint64_t table_moves; // the graphs have the table's address as it was after so many
};

static void clear(lt_backend *backend, entry *e) {
    if (e->graph)
        backend->graphs->destroy(backend, e->graph);
    memset(e, 0, sizeof *e);
}

void lt_step_drop_graphs(lt_step *step) {
    for (int i = 0; step->graphs && i < MOST_GRAPHS; i++)
        clear(step->engine->backend, &step->graphs->entries[i]);
    free(step->graphs);
    step->graphs = NULL;
}

static bool same_shape(const lt_step_shape *a, const lt_step_shape *b) {
    return a->rows == b->rows && memcmp(a->points, b->points, sizeof a->points) == 0 &&
           memcmp(a->entries, b->entries, sizeof a->entries) == 0;
}

// The shape's entry, or else the stalest, cleared for it.
static entry *find(lt_step *step) {
    entry *stalest = step->graphs->entries;
    for (entry *e = step->graphs->entries; e < step->graphs->entries + MOST_GRAPHS; e++) {
        if (e->last_used && same_shape(&e->shape, &step->shape))
            return e;
        stalest = e->last_used < stalest->last_used ? e : stalest;
    }
    clear(step->engine->backend, stalest);
    stalest->shape = step->shape;
    return stalest;
}

static void record(lt_step *step, entry *e) {
    lt_backend *backend = step->engine->backend;
    lt_context *ctx = &step->ctx;
    lt_error ending = {LT_OK};
    if (backend->graphs->begin(backend, &ctx->error) == LT_OK) {
        lt_step_forward(step);
        if (backend->graphs->end(backend, &e->graph, &ending) != LT_OK)
            e->graph = NULL;
    }
    if (e->graph && lt_failed(ctx)) {
        backend->graphs->destroy(backend, e->graph);
        e->graph = NULL;
    }
    e->unrecordable = !e->graph;
    backend->slow_paths[LT_SLOW_GRAPH_UNRECORDED] += e->unrecordable;
    if (ctx->error.code != LT_INTERNAL) // Any other failure leaves the step to run eagerly.
        ctx->error = ending.code == LT_INTERNAL ? ending : (lt_error){LT_OK};
}

void lt_step_replay(lt_step *step) {
    lt_backend *backend = step->engine->backend;
    if (step->graphs && step->graphs->table_moves != step->table.moves)
        lt_step_drop_graphs(step);
    if (!step->graphs && (step->graphs = calloc(1, sizeof *step->graphs)))
        step->graphs->table_moves = step->table.moves;
    entry *e = step->graphs ? find(step) : NULL;
    if (e && e->last_used && !e->graph && !e->unrecordable)
        record(step, e);
    if (e)
        e->last_used = ++step->graphs->clock;
    if (lt_failed(&step->ctx))
        return;
    if (e && e->graph) {
        backend->graphs->launch(backend, e->graph, &step->ctx.error);
        step->replays++;
    } else {
        lt_step_forward(step);
    }
}
