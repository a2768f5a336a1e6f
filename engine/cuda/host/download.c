// Downloads and fences.
//
// A download is first copied, in the stream's order, to a chunk of device memory, so its source may
// change or be freed at once. Small ones share a launch (copies.c). At a fence, or when it is full,
// the chunk crosses to its pinned twin on a second stream while the first goes on. `wait` then
// hands out its pieces.
#include "cuda/host/device.h"

#include <stdlib.h>

enum { CHUNKS = 8, CHUNK_BYTES = 8 << 20, CHUNK_DELIVERIES = 16384, FENCES = 16 };

typedef struct {
    void *to;
    int32_t offset, bytes;
} delivery;

typedef struct {
    char *staged, *pinned;
    cudaEvent_t filled, arrived;
    uint64_t fence; // the first that comes after its downloads
    int32_t used, count;
    delivery deliveries[CHUNK_DELIVERIES];
} chunk;

struct lt_cuda_downloads {
    cudaStream_t stream;
    // The chunks from `delivered` up to `sent` are crossing, and number `sent` is being filled.
    chunk chunks[CHUNKS];
    uint64_t delivered, sent;
    cudaEvent_t fences[FENCES];
    uint64_t last_fence;
};

static chunk *filling(lt_cuda_downloads *ring) {
    return &ring->chunks[ring->sent % CHUNKS];
}

static lt_code deliver_oldest(lt_cuda_device *device, lt_error *err) {
    lt_cuda_downloads *ring = device->downloads;
    chunk *oldest = &ring->chunks[ring->delivered % CHUNKS];
    LT_CUDA_TRY(device, err, cudaEventSynchronize, oldest->arrived);
    for (int i = 0; i < oldest->count; i++) {
        const delivery *piece = &oldest->deliveries[i];
        memcpy(piece->to, oldest->pinned + piece->offset, (size_t)piece->bytes);
    }
    oldest->used = oldest->count = 0;
    ring->delivered++;
    return LT_OK;
}

static lt_code send_chunk(lt_cuda_device *device, lt_error *err) {
    lt_cuda_downloads *ring = device->downloads;
    chunk *full = filling(ring);
    LT_TRY(lt_cuda_settle(device, err));
    if (full->count == 0)
        return LT_OK;
    LT_CUDA_TRY(device, err, cudaEventRecord, full->filled, device->stream);
    LT_CUDA_TRY(device, err, cudaStreamWaitEvent, ring->stream, full->filled, 0);
    LT_CUDA_TRY(device, err, cudaMemcpyAsync, full->pinned, full->staged, (size_t)full->used,
                cudaMemcpyDeviceToHost, ring->stream);
    LT_CUDA_TRY(device, err, cudaEventRecord, full->arrived, ring->stream);
    full->fence = ring->last_fence + 1;
    ring->sent++;
    return ring->sent - ring->delivered == CHUNKS ? deliver_oldest(device, err) : LT_OK;
}

// Stages a download in the chunk that is being filled, which has room for it.
static lt_code stage(lt_cuda_device *device, void *to, const char *from, int32_t bytes,
                     lt_error *err) {
    chunk *open = filling(device->downloads);
    if (bytes <= LT_CUDA_HELD_BYTES) {
        LT_TRY(lt_cuda_hold_download(device, open->staged + open->used, from, bytes, err));
    } else {
        LT_TRY(lt_cuda_settle(device, err));
        LT_CUDA_TRY(device, err, cudaMemcpyAsync, open->staged + open->used, from, (size_t)bytes,
                    cudaMemcpyDeviceToDevice, device->stream);
    }
    open->deliveries[open->count++] = (delivery){to, open->used, bytes};
    open->used += (int32_t)lt_round_up(bytes, 16);
    return LT_OK;
}

static lt_code stage_all(lt_cuda_device *device, char *to, const char *from, int64_t bytes,
                         lt_error *err) {
    for (int64_t done = 0; done < bytes;) {
        const chunk *open = filling(device->downloads);
        if (open->used == CHUNK_BYTES || open->count == CHUNK_DELIVERIES) {
            LT_TRY(send_chunk(device, err));
            continue;
        }
        int32_t part = (int32_t)lt_min(bytes - done, CHUNK_BYTES - open->used);
        LT_TRY(stage(device, to + done, from + done, part, err));
        done += part;
    }
    return LT_OK;
}

// Callers free a download's destination after a failure, so nothing may be delivered later. Even
// running out of memory is therefore fatal here, where nothing is allocated.
static lt_code download(lt_backend *backend, void *to, const void *from, int64_t bytes,
                        lt_error *err) {
    lt_cuda_device *device = lt_cuda_device_of(backend);
    LT_TRY(lt_cuda_idle(device, "a download", err));
    return lt_cuda_fatal_unless_ok(device, stage_all(device, to, from, bytes, err), err);
}

static lt_code mark(lt_cuda_device *device, uint64_t *number, lt_error *err) {
    lt_cuda_downloads *ring = device->downloads;
    LT_TRY(send_chunk(device, err));
    *number = ++ring->last_fence;
    LT_CUDA_TRY(device, err, cudaEventRecord, ring->fences[*number % FENCES], device->stream);
    return LT_OK;
}

static lt_code fence(lt_backend *backend, uint64_t *number, lt_error *err) {
    lt_cuda_device *device = lt_cuda_device_of(backend);
    LT_TRY(lt_cuda_idle(device, "a fence", err));
    return lt_cuda_fatal_unless_ok(device, mark(device, number, err), err);
}

// If a later fence has reused an old fence's event, waiting for that event covers both.
static lt_code deliver_up_to(lt_cuda_device *device, uint64_t number, lt_error *err) {
    lt_cuda_downloads *ring = device->downloads;
    LT_CUDA_TRY(device, err, cudaEventSynchronize, ring->fences[number % FENCES]);
    while (ring->delivered < ring->sent && ring->chunks[ring->delivered % CHUNKS].fence <= number)
        LT_TRY(deliver_oldest(device, err));
    return LT_OK;
}

static lt_code wait_for(lt_backend *backend, uint64_t number, lt_error *err) {
    lt_cuda_device *device = lt_cuda_device_of(backend);
    LT_TRY(lt_cuda_idle(device, "a wait", err));
    return lt_cuda_fatal_unless_ok(device, deliver_up_to(device, number, err), err);
}

lt_code lt_cuda_downloads_open(lt_cuda_device *device, lt_error *err) {
    device->backend.download = download;
    device->backend.fence = fence;
    device->backend.wait = wait_for;
    lt_cuda_downloads *ring = device->downloads = calloc(1, sizeof *ring);
    if (!ring)
        return lt_fail_memory(err);
    LT_CUDA_TRY(device, err, cudaStreamCreateWithFlags, &ring->stream, cudaStreamNonBlocking);
    for (chunk *each = ring->chunks; each < ring->chunks + CHUNKS; each++) {
        LT_CUDA_TRY(device, err, cudaMalloc, (void **)&each->staged, CHUNK_BYTES);
        LT_CUDA_TRY(device, err, cudaMallocHost, (void **)&each->pinned, CHUNK_BYTES);
        LT_CUDA_TRY(device, err, cudaEventCreateWithFlags, &each->filled, cudaEventDisableTiming);
        LT_CUDA_TRY(device, err, cudaEventCreateWithFlags, &each->arrived, LT_CUDA_AWAITED_EVENT);
    }
    for (int i = 0; i < FENCES; i++)
        LT_CUDA_TRY(device, err, cudaEventCreateWithFlags, &ring->fences[i], LT_CUDA_AWAITED_EVENT);
    return LT_OK;
}

static void destroy_event(cudaEvent_t event) {
    if (event)
        (void)cudaEventDestroy(event);
}

void lt_cuda_downloads_close(lt_cuda_device *device) {
    lt_cuda_downloads *ring = device->downloads;
    if (!ring)
        return;
    if (ring->stream) {
        (void)cudaStreamSynchronize(ring->stream);
        (void)cudaStreamDestroy(ring->stream);
    }
    for (chunk *each = ring->chunks; each < ring->chunks + CHUNKS; each++) {
        (void)cudaFree(each->staged);
        if (each->pinned)
            (void)cudaFreeHost(each->pinned);
        destroy_event(each->filled);
        destroy_event(each->arrived);
    }
    for (int i = 0; i < FENCES; i++)
        destroy_event(ring->fences[i]);
    free(ring);
    device->downloads = NULL;
}
