#include "cpu/reference/reference.h"

#include <stdlib.h>

enum { KEYS, VALUES };

// Of a [rows, heads, n] tensor.
static float *head_of(const lt_tensor *tensor, int64_t row, int64_t head) {
    return lt_reference_row(tensor, row) + head * tensor->strides[1];
}

static void rotate(float *head, const lt_tensor *frequencies, int32_t position,
                   const lt_rotary_attributes *how) {
    int64_t pairs = frequencies->shape[0];
    for (int64_t i = 0; i < pairs; i++) {
        double angle = (float)position * (float)lt_reference_get(frequencies, i);
        double cosine = cos(angle) * how->scale, sine = sin(angle) * how->scale;
        float *low = head + how->first + (how->interleaved ? 2 * i : i);
        float *high = low + (how->interleaved ? 1 : pairs);
        double x = *low, y = *high;
        *low = (float)(x * cosine - y * sine);
        *high = (float)(y * cosine + x * sine);
    }
}

LT_REFERENCE_KERNEL(ROTARY) {
    const lt_tensor *x = &call->inputs[0];
    const int32_t *positions = lt_data(&call->inputs[1]);
    for (int64_t row = 0; row < x->shape[0]; row++)
        for (int64_t head = 0; head < x->shape[1]; head++) {
            float *out = head_of(&call->outputs[0], row, head);
            memmove(out, head_of(x, row, head), (size_t)x->shape[2] * sizeof *out);
            rotate(out, &call->inputs[2], positions[row], call->attributes);
        }
    return LT_OK;
}

static float *cached(const lt_tensor *cache, const lt_attention_attributes *how, int which,
                     int64_t kv_head, int32_t slot) {
    return lt_reference_row(cache, slot / LT_PAGE_SLOTS) +
           (kv_head * LT_PAGE_SLOTS + slot % LT_PAGE_SLOTS) * cache->shape[3] +
           (which == VALUES ? lt_key_dim(cache, how) : 0);
}

static const lt_key_row *key_row(const lt_call *call, int64_t row) {
    return (const lt_key_row *)lt_data(&call->inputs[0]) + row;
}

LT_REFERENCE_KERNEL(CACHE_WRITE) {
    const lt_tensor *cache = &call->outputs[0], *queries = &call->outputs[1];
    const lt_tensor *frequencies = &call->inputs[3];
    const lt_attention_attributes *how = call->attributes;
    const lt_rotary_attributes *rotary = &how->rotary;
    for (int64_t row = 0; row < call->inputs[1].shape[0]; row++) {
        int32_t position = key_row(call, row)->position;
        if (position < 0)
            continue;
        int32_t slot = key_row(call, row)->slots[position];
        for (int64_t head = 0; head < cache->shape[1]; head++) {
            for (int which = KEYS; which <= VALUES; which++) {
                const lt_tensor *given = &call->inputs[1 + which];
                memcpy(cached(cache, how, which, head, slot), head_of(given, row, head),
                       (size_t)given->shape[2] * sizeof(float));
            }
            if (lt_present(frequencies))
                rotate(cached(cache, how, KEYS, head, slot), frequencies, position, rotary);
        }
        for (int64_t head = 0; lt_present(queries) && head < queries->shape[1]; head++)
            rotate(head_of(queries, row, head), frequencies, position, rotary);
    }
    return LT_OK;
}

static bool sees(const lt_call *call, int64_t row, int64_t key) {
    int32_t window = ((const lt_attention_attributes *)call->attributes)->form.window;
    int32_t position = key_row(call, row)->position;
    return key <= position && (window == 0 || position - key < window);
}

// The keys or values that a query head reads at a position.
static const float *seen(const lt_call *call, int which, int64_t row, int64_t head, int64_t key) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *cache = &call->inputs[1];
    int64_t kv_head = (how->first_head + head) / (how->heads / cache->shape[1]);
    return cached(cache, how, which, kv_head, key_row(call, row)->slots[key]);
}

float lt_reference_sink(const lt_tensor *sinks, int64_t head) {
    return lt_present(sinks) ? (float)lt_reference_get(sinks, head) : -INFINITY;
}

static float as_bfloat16(float value) {
    return lt_bf16_to_float(lt_float_to_bf16(value));
}

double lt_reference_alibi(const lt_attention_form *form, const lt_tensor *slopes, int64_t head,
                          int64_t key, int64_t position) {
    if (!lt_present(slopes))
        return 0;
    const float slope = (float)lt_reference_get(slopes, head);
    if (!form->coarse_alibi)
        return slope * (double)(key - position);
    return form->scale * ((double)as_bfloat16(slope * as_bfloat16((float)key)) -
                          as_bfloat16(slope * as_bfloat16((float)position)));
}

static void score(const lt_call *call, int64_t row, int64_t head, float *scores, int64_t keys) {
    const lt_attention_attributes *how = call->attributes;
    const float *query = head_of(&call->inputs[2], row, head);
    for (int64_t key = 0; key < keys; key++) {
        scores[key] = -INFINITY;
        if (!sees(call, row, key))
            continue;
        const float *other = seen(call, KEYS, row, head, key);
        double sum = 0;
        for (int64_t i = 0; i < call->inputs[2].shape[2]; i++)
            sum += (double)query[i] * other[i];
        sum = sum * how->form.scale + lt_reference_alibi(&how->form, &call->inputs[LT_SLOPES_INPUT],
                                                         how->first_head + head, key,
                                                         key_row(call, row)->position);
        scores[key] =
            (float)(how->form.soft_cap > 0 ? how->form.soft_cap * tanh(sum / how->form.soft_cap)
                                           : sum);
    }
}

static void mix(const lt_call *call, int64_t row, int64_t head, const float *shares, int64_t keys) {
    float *out = head_of(&call->outputs[0], row, head);
    for (int64_t i = 0; i < call->outputs[0].shape[2]; i++) {
        double sum = 0;
        for (int64_t key = 0; key < keys; key++)
            if (sees(call, row, key))
                sum += (double)shares[key] * seen(call, VALUES, row, head, key)[i];
        out[i] = (float)sum;
    }
}

LT_REFERENCE_KERNEL(ATTENTION) {
    const lt_attention_attributes *how = call->attributes;
    const lt_tensor *out = &call->outputs[0];
    for (int64_t row = 0; row < out->shape[0]; row++) {
        int64_t keys = lt_max(key_row(call, row)->position, 0) + 1;
        float *pattern = calloc((size_t)keys, sizeof *pattern);
        if (!pattern)
            return lt_fail_memory(err);
        for (int64_t head = 0; head < out->shape[1]; head++) {
            score(call, row, head, pattern, keys);
            lt_reference_softmax(
                pattern, pattern, keys, (lt_softmax_attributes){.empty_is_zero = true},
                lt_reference_sink(&call->inputs[LT_SINKS_INPUT], how->first_head + head));
            mix(call, row, head, pattern, keys);
        }
        free(pattern);
    }
    return LT_OK;
}

LT_REFERENCE_KERNEL(ATTENTION_SCORES) {
    const lt_tensor *out = &call->outputs[0];
    for (int64_t row = 0; row < out->shape[0]; row++)
        for (int64_t head = 0; head < out->shape[1]; head++)
            score(call, row, head, head_of(out, row, head), out->shape[2]);
    return LT_OK;
}

LT_REFERENCE_KERNEL(ATTENTION_MASK) {
    const lt_tensor *pattern = &call->outputs[0];
    int64_t keys = pattern->shape[2], row_length = pattern->shape[1] * keys;
    for (int64_t i = 0, count = lt_elements(pattern); i < count; i++)
        if (!sees(call, i / row_length, i % keys))
            lt_reference_set(pattern, i, ((const lt_attention_attributes *)call->attributes)->fill);
    return LT_OK;
}

LT_REFERENCE_KERNEL(ATTENTION_MIX) {
    const lt_tensor *pattern = &call->inputs[2];
    for (int64_t row = 0; row < pattern->shape[0]; row++)
        for (int64_t head = 0; head < pattern->shape[1]; head++)
            mix(call, row, head, head_of(pattern, row, head), pattern->shape[2]);
    return LT_OK;
}
