// The CUDA back end's state, shared by its host code and its kernels' launchers.
//
// All work goes in order down one stream. A second stream only carries finished downloads to the
// host. The card is the first that CUDA_VISIBLE_DEVICES shows.
#ifndef LT_CUDA_HOST_DEVICE_H
#define LT_CUDA_HOST_DEVICE_H

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <pthread.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/util.h"
#include "cuda/host/tuning.h"
#include "ops/backend.h"

typedef struct lt_cuda_uploads lt_cuda_uploads;
typedef struct lt_cuda_downloads lt_cuda_downloads;

typedef struct {
    lt_backend backend; // first, so that a back end's address is its device's
    char name[320];
    int multiprocessors;
    bool invariant; // see lt_cuda_options
    lt_cuda_tuning tuning;
    cudaStream_t stream;
    cublasHandle_t blas;
    bool recording; // a graph
    lt_error lost;  // the first fatal error, which every later call gives again

    cudaMemPool_t pool; // NULL where the driver has none
    void *blas_workspace;
    void *scratch;   // never moves, so graphs may keep its address
    void *oversized; // the running op's scratch, when it needs more
    void **unfreed;  // waiting for the downloads that may read them, or for a recording to end
    int unfreed_count, unfreed_capacity;

    pthread_mutex_t packing;
    lt_cuda_uploads *uploads;
    lt_cuda_downloads *downloads;
} lt_cuda_device;

static inline lt_cuda_device *lt_cuda_device_of(lt_backend *backend) {
    return (lt_cuda_device *)backend;
}

// The flags of an event that the host waits for. Without the second, the driver spins meanwhile.
enum { LT_CUDA_AWAITED_EVENT = cudaEventDisableTiming | cudaEventBlockingSync };

// errors.c. Running out of memory is LT_RESOURCE_EXHAUSTED; any other failure loses the device.
lt_code lt_cuda_check(lt_cuda_device *device, cudaError_t result, const char *call, lt_error *err);
lt_code lt_cuda_check_blas(lt_cuda_device *device, cublasStatus_t result, const char *call,
                           lt_error *err);
#define LT_CUDA_TRY(device, err, function, ...) \
    LT_TRY(lt_cuda_check(device, function(__VA_ARGS__), #function, err))
// Fails if the device is lost.
lt_code lt_cuda_alive(const lt_cuda_device *device, lt_error *err);
// Also if it is recording a graph, which cannot hold `what`.
lt_code lt_cuda_idle(const lt_cuda_device *device, const char *what, lt_error *err);

// memory.c
lt_code lt_cuda_memory_open(lt_cuda_device *device, lt_error *err);
void lt_cuda_memory_close(lt_cuda_device *device);
// Call this before queueing work: it queues the downloads and frees that were held back to be
// batched, which must come first.
lt_code lt_cuda_settle(lt_cuda_device *device, lt_error *err);
// Memory for the running op, which may ask once. It is aligned to LT_CUDA_ALIGNMENT.
lt_code lt_cuda_scratch(lt_cuda_device *device, int64_t bytes, void **scratch, lt_error *err);
void lt_cuda_release_scratch(lt_cuda_device *device);
enum { LT_CUDA_ALIGNMENT = 256, LT_CUDA_SCRATCH_BYTES = 64 << 20 };

// upload.c
lt_code lt_cuda_uploads_open(lt_cuda_device *device, lt_error *err);
void lt_cuda_uploads_close(lt_cuda_device *device);

// download.c
lt_code lt_cuda_downloads_open(lt_cuda_device *device, lt_error *err);
void lt_cuda_downloads_close(lt_cuda_device *device);
bool lt_cuda_downloads_held(const lt_cuda_device *device);
lt_code lt_cuda_downloads_flush(lt_cuda_device *device, lt_error *err);

// graph.c
extern const lt_graph_methods lt_cuda_graphs;

#ifdef __cplusplus
}
#endif

#endif
