#include "ops/queue.h"

#include "ops/schemas.h"

#include <stdalign.h>
#include <stdlib.h>

// The work of one piece, which takes some tens of milliseconds on two cores, or on a card.
static const double HOST_PIECE_WORK = 0x1p32, DEVICE_PIECE_WORK = 0x1p39;
// Pieces start where a packed matrix's panels and its blocks of scales do.
enum { PIECE_MULTIPLE = 128 };

typedef struct lt_waiting_op {
    struct lt_waiting_op *next;
    lt_call call;
    double work;
    int64_t done; // of the rows or columns that a product is cut along
    lt_epilogue epilogue;
    alignas(max_align_t) char attributes[];
} waiting_op;

void lt_queue_resume(lt_context *ctx, lt_queue *queue, double deadline) {
    if (queue->piece_work == 0)
        queue->piece_work = ctx->backend->host_memory ? HOST_PIECE_WORK : DEVICE_PIECE_WORK;
    queue->deadline = deadline;
    ctx->queue = queue;
}

static void drop_first(lt_queue *queue) {
    waiting_op *op = queue->first;
    queue->first = op->next;
    for (int i = 0; i < LT_MAX_INPUTS; i++)
        lt_release(&op->call.inputs[i]);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        lt_release(&op->call.outputs[i]);
    free(op);
}

void lt_queue_clear(lt_queue *queue) {
    while (queue->first)
        drop_first(queue);
}

static void hold_back(lt_context *ctx, const lt_call *call, double work) {
    const size_t attribute_bytes = lt_op_schema(call->op)->attribute_bytes;
    lt_queue *queue = ctx->queue;
    waiting_op *op = malloc(sizeof *op + attribute_bytes);
    if (!op) {
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED, "out of memory for an op that waits");
        return;
    }
    *op = (waiting_op){.call = *call, .work = work};
    if (attribute_bytes)
        op->call.attributes = memcpy(op->attributes, call->attributes, attribute_bytes);
    lt_gemm_attributes *product = (lt_gemm_attributes *)(void *)op->attributes;
    if (call->op == LT_OP_GEMM && product->epilogue) {
        op->epilogue = *product->epilogue;
        product->epilogue = &op->epilogue;
    }
    for (int i = 0; i < LT_MAX_INPUTS; i++)
        lt_retain(call->inputs[i]);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        lt_retain(call->outputs[i]);
    *(queue->first ? &queue->last->next : &queue->first) = op;
    queue->last = op;
}

// A device queues its work, so we must wait for it before the clock shows how long it took.
static void before_running(lt_context *ctx, lt_queue *queue, double work) {
    enum { OPS_PER_WAIT = 128 }; // at most, since an op that moves memory has little work to show
    if (queue->unawaited_work >= queue->piece_work) {
        lt_context_catch_up(ctx);
        queue->unawaited_work = 0;
    }
    queue->unawaited_work += work + queue->piece_work / OPS_PER_WAIT;
}

bool lt_queue_takes(lt_context *ctx, const lt_call *call, double work) {
    const lt_schema *schema = lt_op_schema(call->op);
    lt_queue *queue = ctx->queue;
    if (schema->has_attributes && !schema->attribute_bytes) { // They cannot be kept.
        while (lt_queue_step(ctx))
            continue;
    } else if (queue->first || work > queue->piece_work || lt_now() > queue->deadline) {
        hold_back(ctx, call, work);
        return true;
    }
    before_running(ctx, queue, work);
    return lt_failed(ctx);
}

// The axis of a product's output, counted from its last, that it can be cut along without a change
// of any bit: 1 for columns, 2 for rows, or 0.
static int axis_to_cut(const lt_call *call) {
    const lt_gemm_attributes *how = call->attributes;
    for (int i = 0; i < LT_MAX_OUTPUTS; i++) {
        const lt_tensor *out = &call->outputs[i];
        if (how->epilogue && how->epilogue->reductions[i] != LT_REDUCE_NONE)
            return 0;
        for (int j = 0; out->buffer && j < LT_MAX_INPUTS; j++)
            if (call->inputs[j].buffer == out->buffer && !lt_same_view(&call->inputs[j], out))
                return 0;
        if (out->buffer &&
            (call->inputs[0].buffer == out->buffer || call->inputs[1].buffer == out->buffer))
            return 0;
    }
    const int64_t *sizes = call->outputs[0].shape + call->outputs[0].rank - 2;
    if (how->along == LT_ALONG_M || how->along == LT_ALONG_N)
        return how->along == LT_ALONG_M ? 1 : 2;
    return sizes[0] > sizes[1] ? 2 : 1;
}

static void narrow_to(lt_tensor *tensor, int from_last, int64_t first, int64_t count) {
    if (lt_present(tensor))
        *tensor = lt_slice(*tensor, tensor->rank - from_last, first, count, 1);
}

// Makes `piece`, a copy of the op's call, its next piece. Gives that piece's share of the whole.
static double cut_piece(waiting_op *op, double piece_work, lt_call *piece, bool *last) {
    const int axis = op->call.op == LT_OP_GEMM && op->work > piece_work ? axis_to_cut(piece) : 0;
    *last = true;
    if (!axis)
        return 1;
    const int64_t length = piece->outputs[0].shape[piece->outputs[0].rank - axis];
    const int64_t wanted = (int64_t)((double)length * piece_work / op->work);
    const int64_t count = lt_min(length - op->done, lt_round_up(wanted + 1, PIECE_MULTIPLE));
    narrow_to(&piece->inputs[axis == 1], axis, op->done, count);
    for (int i = LT_GEMM_EPILOGUE_INPUTS; i < LT_MAX_INPUTS; i++)
        narrow_to(&piece->inputs[i], axis, op->done, count);
    for (int i = 0; i < LT_MAX_OUTPUTS; i++)
        narrow_to(&piece->outputs[i], axis, op->done, count);
    op->done += count;
    *last = op->done == length;
    return (double)count / (double)length;
}

bool lt_queue_step(lt_context *ctx) {
    lt_queue *queue = ctx->queue;
    if (!queue || !queue->first || lt_failed(ctx))
        return false;
    struct lt_tape *tape = ctx->tape;
    lt_call piece = queue->first->call;
    bool last;
    const double share = cut_piece(queue->first, queue->piece_work, &piece, &last);
    before_running(ctx, queue, share * queue->first->work);
    ctx->queue = NULL;
    ctx->tape = NULL;
    lt_run(ctx, &piece);
    ctx->queue = queue;
    ctx->tape = tape;
    if (last)
        drop_first(queue);
    return !lt_failed(ctx);
}
