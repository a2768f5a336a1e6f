// What the emulator's parts share. Every call into the runtime holds one lock, and so does all the
// queued work that such a call runs.
#ifndef LT_EMULATOR_CARD_H
#define LT_EMULATOR_CARD_H

#include "cuda_runtime.h"

#include <mutex>

namespace emulator {

// A number from the environment: LAYERTAP_EMULATOR_ and the name.
long setting(const char *name, long otherwise);

// Runs `body` under the lock, unless the card is lost, and keeps its error for cudaGetLastError.
cudaError_t api_call(const std::function<cudaError_t()> &body);
// The same, even then: for what only releases the host's memory.
cudaError_t cleanup_call(const std::function<void()> &body);
// Prints why, and fails every later call.
void lose_card(const char *why);
bool is_lost();

// ledger.cpp. `kind` is launch, graph, allocate or wait.
void write_ledger(const char *kind, const char *what);

// streams.cpp. Work runs as late as it can: when the host waits for it.
void queue(cudaStream_t stream, std::function<void()> work);
// The same for a kernel, a copy or a library's call, which the ledger counts outside a recording.
void queue_launch(cudaStream_t stream, const char *what, std::function<void()> work);
void finish_all_streams();
// Whether this thread is recording a graph, which a call that cannot be recorded then spoils.
bool spoils_recording();

// memory.cpp. Device memory can be touched only while one of these exists.
struct device_access {
    device_access();
    ~device_access();
};
bool is_device_range(const void *data, size_t bytes);
// For queued work, which may use a buffer that the host has freed since.
bool is_still_device_range(const void *data, size_t bytes);
void check_some_guards();

// threads.cpp
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
              const std::function<void()> &thread);

} // namespace emulator

#endif
