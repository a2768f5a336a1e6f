// Cuts buffers out of large segments of device memory, and keeps the books on the host, so that a
// warm server asks the driver for nothing. It never touches the memory, and makes no call to CUDA.
//
// Sizes come in tiers that do not share segments, so that a small buffer which lives long cannot
// keep a huge segment from going back to the driver. One thread at a time uses a heap.
#ifndef LT_CUDA_HOST_HEAP_H
#define LT_CUDA_HOST_HEAP_H

#include <stdbool.h>
#include <stdint.h>

typedef struct lt_cuda_heap lt_cuda_heap;

// NULL if memory runs out.
lt_cuda_heap *lt_cuda_heap_new(void);
// The caller frees any segments that the heap still has.
void lt_cuda_heap_delete(lt_cuda_heap *heap);

// NULL if no segment has room. `any_tier` is the last resort.
void *lt_cuda_heap_take(lt_cuda_heap *heap, int64_t bytes, bool any_tier);
void lt_cuda_heap_put_back(lt_cuda_heap *heap, void *data);

// The size of the segment to add for a buffer that found no room. It is a multiple of that buffer's
// size.
int64_t lt_cuda_heap_segment_bytes(int64_t bytes);
// Adds a segment to the tier of `buffer_bytes`. Returns false if the host's memory runs out.
bool lt_cuda_heap_add(lt_cuda_heap *heap, void *segment, int64_t bytes, int64_t buffer_bytes);
// Removes a segment that holds no buffer, and gives it. NULL if there is none.
void *lt_cuda_heap_remove_idle(lt_cuda_heap *heap);
// The bytes of all the segments that hold no buffer.
int64_t lt_cuda_heap_idle_bytes(const lt_cuda_heap *heap);

#endif
