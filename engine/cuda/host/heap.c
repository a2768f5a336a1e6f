#include "cuda/host/heap.h"

#include "cuda/host/device.h"

#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

// A tier takes the buffers up to its first number, in segments of about its second.
static const struct {
    int64_t largest, segment;
} TIERS[] = {{1 << 20, 8 << 20}, {16 << 20, 64 << 20}, {256 << 20, 0}, {INT64_MAX, 0}};

// Free blocks are listed by size, with four bins to each power of two.
enum { BINS = 4 * 64 };

typedef struct block {
    char *data;
    int64_t bytes;
    int tier;
    bool is_free;
    struct block *before, *after; // its neighbours in its segment
    LIST_ENTRY(block) in_bin;
} block;

struct lt_cuda_heap {
    LIST_HEAD(, block) bins[LT_COUNT(TIERS)][BINS];
    void *blocks; // all of them by address, as a tree of tsearch's
    int64_t idle_bytes;
};

static int tier_of(int64_t bytes) {
    int tier = 0;
    while (bytes > TIERS[tier].largest)
        tier++;
    return tier;
}

static int bin_of(int64_t bytes) {
    int power = 63 - __builtin_clzll((uint64_t)bytes | 4);
    return 4 * power + (int)(bytes >> (power - 2) & 3);
}

static int compare_addresses(const void *left, const void *right) {
    const char *a = ((const block *)left)->data, *b = ((const block *)right)->data;
    return (a > b) - (a < b);
}

static bool is_whole_segment(const block *b) {
    return !b->before && !b->after;
}

static void list_as_free(lt_cuda_heap *heap, block *b) {
    b->is_free = true;
    LIST_INSERT_HEAD(&heap->bins[b->tier][bin_of(b->bytes)], b, in_bin);
    heap->idle_bytes += is_whole_segment(b) ? b->bytes : 0;
}

static void unlist(lt_cuda_heap *heap, block *b) {
    b->is_free = false;
    LIST_REMOVE(b, in_bin);
    heap->idle_bytes -= is_whole_segment(b) ? b->bytes : 0;
}

static block *new_block(lt_cuda_heap *heap, block value) {
    block *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = value;
    if (tsearch(made, &heap->blocks, compare_addresses))
        return made;
    free(made);
    return NULL;
}

static void delete_block(lt_cuda_heap *heap, block *b) {
    tdelete(b, &heap->blocks, compare_addresses);
    free(b);
}

lt_cuda_heap *lt_cuda_heap_new(void) {
    return calloc(1, sizeof(lt_cuda_heap));
}

void lt_cuda_heap_delete(lt_cuda_heap *heap) {
    if (heap)
        tdestroy(heap->blocks, free);
    free(heap);
}

static block *find_room(const lt_cuda_heap *heap, int tier, int64_t bytes) {
    for (int bin = bin_of(bytes); bin < BINS; bin++)
        for (block *b = LIST_FIRST(&heap->bins[tier][bin]); b; b = LIST_NEXT(b, in_bin))
            if (b->bytes >= bytes)
                return b;
    return NULL;
}

// If the host has no memory to record the block's remainder, the buffer keeps the whole block.
static void split(lt_cuda_heap *heap, block *b, int64_t bytes) {
    block *rest = b->bytes > bytes ? new_block(heap, (block){b->data + bytes, b->bytes - bytes,
                                                             b->tier, .before = b, b->after})
                                   : NULL;
    if (!rest)
        return;
    if (rest->after)
        rest->after->before = rest;
    b->after = rest;
    b->bytes = bytes;
    list_as_free(heap, rest);
}

void *lt_cuda_heap_take(lt_cuda_heap *heap, int64_t bytes, bool any_tier) {
    block *found = find_room(heap, tier_of(bytes), bytes);
    for (int tier = 0; any_tier && !found && tier < LT_COUNT(TIERS); tier++)
        found = find_room(heap, tier, bytes);
    if (!found)
        return NULL;
    unlist(heap, found);
    split(heap, found, lt_round_up(bytes, LT_CUDA_ALIGNMENT));
    return found->data;
}

static void absorb_next(lt_cuda_heap *heap, block *b) {
    block *next = b->after;
    b->bytes += next->bytes;
    if ((b->after = next->after))
        b->after->before = b;
    delete_block(heap, next);
}

void lt_cuda_heap_put_back(lt_cuda_heap *heap, void *data) {
    block *b = *(block **)tfind(&(block){data}, &heap->blocks, compare_addresses);
    if (b->after && b->after->is_free) {
        unlist(heap, b->after);
        absorb_next(heap, b);
    }
    if (b->before && b->before->is_free) {
        b = b->before;
        unlist(heap, b);
        absorb_next(heap, b);
    }
    list_as_free(heap, b);
}

int64_t lt_cuda_heap_segment_bytes(int64_t bytes) {
    int64_t each = lt_round_up(bytes, LT_CUDA_ALIGNMENT);
    return each * lt_max(1, TIERS[tier_of(bytes)].segment / each);
}

bool lt_cuda_heap_add(lt_cuda_heap *heap, void *segment, int64_t bytes, int64_t buffer_bytes) {
    block *whole = new_block(heap, (block){segment, bytes, tier_of(buffer_bytes)});
    if (whole)
        list_as_free(heap, whole);
    return whole;
}

void *lt_cuda_heap_remove_idle(lt_cuda_heap *heap) {
    for (int tier = 0; heap->idle_bytes > 0 && tier < LT_COUNT(TIERS); tier++) {
        for (int bin = 0; bin < BINS; bin++) {
            block *b = LIST_FIRST(&heap->bins[tier][bin]);
            while (b && !is_whole_segment(b))
                b = LIST_NEXT(b, in_bin);
            if (!b)
                continue;
            void *segment = b->data;
            unlist(heap, b);
            delete_block(heap, b);
            return segment;
        }
    }
    return NULL;
}

int64_t lt_cuda_heap_idle_bytes(const lt_cuda_heap *heap) {
    return heap->idle_bytes;
}
