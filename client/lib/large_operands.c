#include "lib/large_operands.h"

#include "base/map.h"
#include "base/util.h"

#include <string.h>

enum { CHUNK_BYTES = 1020 << 10 }; // so that its message is under 1 MiB

typedef struct {
    client_large_operands *large;
    bool copy;
    lt_map by_address; // the last tensor there, with its digest: runs often share one
    lt_map by_digest;
    lt_error *err;
} finder;

static bool is_large(const Layertap__V1__Tensor *tensor) {
    return tensor->data.len >= CLIENT_LARGE_OPERAND_BYTES;
}

static bool is_alike(const Layertap__V1__Tensor *a, const Layertap__V1__Tensor *b) {
    return a->dtype == b->dtype && a->scale_layout == b->scale_layout && a->n_shape == b->n_shape &&
           memcmp(a->shape, b->shape, a->n_shape * sizeof *a->shape) == 0;
}

// Replaces `*item` with a pointer to a private copy, which may then be changed.
static lt_code own(finder *f, void *item, size_t bytes) {
    void *original;
    memcpy((void *)&original, item, sizeof original);
    void *copy = bytes ? lt_arena_copy(&f->large->arena, original, bytes) : original;
    memcpy(item, (void *)&copy, sizeof copy);
    return copy || !bytes ? LT_OK : lt_fail_memory(f->err);
}

static lt_code add_operand(finder *f, const Layertap__V1__Tensor *tensor,
                           client_large_operand **operand) {
    lt_arena *arena = &f->large->arena;
    client_large_operand next = {.data = tensor->data.data, .bytes = tensor->data.len};
    LT_TRY(lt_tensor_digest(tensor, next.data, next.bytes, next.digest, f->err));
    void **slot = lt_map_slot(&f->by_digest, arena, next.digest, sizeof next.digest);
    if (slot && !*slot) {
        if (f->copy)
            LT_TRY(own(f, (void *)&next.data, next.bytes));
        client_large_operand **listed = LT_PUSH(arena, &f->large->list);
        if (listed)
            *slot = *listed = lt_arena_copy(arena, &next, sizeof next);
    }
    *operand = slot ? *slot : NULL;
    return *operand ? LT_OK : lt_fail_memory(f->err);
}

static lt_code replace_data(finder *f, Layertap__V1__Tensor **tensor) {
    void **slot = lt_map_slot(&f->by_address, &f->large->arena, (void *)&(*tensor)->data.data,
                              sizeof(void *));
    if (!slot)
        return lt_fail_memory(f->err);
    if (*slot && is_alike(*slot, *tensor)) {
        *tensor = *slot;
        return LT_OK;
    }
    client_large_operand *operand;
    LT_TRY(add_operand(f, *tensor, &operand));
    LT_TRY(own(f, (void *)tensor, sizeof **tensor));
    (*tensor)->data = (ProtobufCBinaryData){0};
    (*tensor)->digest = (ProtobufCBinaryData){sizeof operand->digest, operand->digest};
    *slot = *tensor;
    return LT_OK;
}

static lt_code replace_in_run(finder *f, Layertap__V1__Run **run) {
    bool owned = false;
    for (size_t i = 0; i < (*run)->n_operands; i++) {
        if (!is_large((*run)->operands[i]->value))
            continue;
        if (!owned) {
            LT_TRY(own(f, (void *)run, sizeof **run));
            LT_TRY(own(f, (void *)&(*run)->operands, (*run)->n_operands * sizeof(void *)));
        }
        owned = true;
        LT_TRY(own(f, (void *)&(*run)->operands[i], sizeof *(*run)->operands[i]));
        LT_TRY(replace_data(f, &(*run)->operands[i]->value));
    }
    return LT_OK;
}

lt_code client_large_operands_find(client_large_operands *large,
                                   const Layertap__V1__TraceRequest *request, bool copy,
                                   lt_error *err) {
    finder f = {large, copy, .err = err};
    Layertap__V1__TraceRequest *light = (Layertap__V1__TraceRequest *)request;
    LT_TRY(own(&f, (void *)&light, sizeof *light));
    LT_TRY(own(&f, (void *)&light->operands, light->n_operands * sizeof(void *)));
    LT_TRY(own(&f, (void *)&light->runs, light->n_runs * sizeof(void *)));
    for (size_t i = 0; i < light->n_operands; i++) {
        if (!is_large(light->operands[i]->value))
            continue;
        LT_TRY(own(&f, (void *)&light->operands[i], sizeof *light->operands[i]));
        LT_TRY(replace_data(&f, &light->operands[i]->value));
    }
    for (size_t i = 0; i < light->n_runs; i++)
        LT_TRY(replace_in_run(&f, &light->runs[i]));
    layertap__v1__trace_upload_request__init(&large->opening);
    large->opening.part_case = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__PART_REQUEST;
    large->opening.request = light;
    return LT_OK;
}

bool client_large_operand_is_missing(const client_large_operand *operand, const char *missing) {
    bool cut_short = strlen(missing) + 1 >= LT_MOST_MISSING_LISTED * sizeof(lt_digest_string);
    return cut_short || strstr(missing, lt_digest_text(operand->digest).text);
}

grpc_byte_buffer *client_large_operand_chunk(const client_large_operand *operand, size_t *sent) {
    Layertap__V1__OperandChunk chunk = LAYERTAP__V1__OPERAND_CHUNK__INIT;
    chunk.digest = (ProtobufCBinaryData){sizeof operand->digest, (uint8_t *)operand->digest};
    chunk.data =
        (ProtobufCBinaryData){(size_t)lt_min(CHUNK_BYTES, (int64_t)(operand->bytes - *sent)),
                              (uint8_t *)operand->data + *sent};
    *sent += chunk.data.len;
    Layertap__V1__TraceUploadRequest part = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__INIT;
    part.part_case = LAYERTAP__V1__TRACE_UPLOAD_REQUEST__PART_CHUNK;
    part.chunk = &chunk;
    return lt_wire_pack(&part.base);
}
