// Streams, events and graphs. A wait runs only the work that it must, so code that forgets to wait,
// or to order two streams, sees stale data.
#include "card.h"

#include <cstdlib>
#include <deque>
#include <memory>
#include <set>
#include <unistd.h>
#include <vector>

using work_list = std::vector<std::function<void()>>;

namespace {

struct work_queue {
    std::deque<std::function<void()>> pending;
    uint64_t done = 0;
};

// A point in a stream's work.
struct mark {
    std::shared_ptr<work_queue> queue;
    uint64_t done = 0;
};

} // namespace

struct emulated_stream {
    std::shared_ptr<work_queue> queue = std::make_shared<work_queue>();
    std::shared_ptr<work_list> recording;
    bool spoiled = false;
};

struct emulated_event {
    mark at;
    bool blocking;
};

struct emulated_graph {
    std::shared_ptr<work_list> work;
};

namespace emulator {
namespace {

std::set<cudaStream_t> streams;
thread_local cudaStream_t recording_stream;

mark end_of(cudaStream_t stream) {
    return {stream->queue, stream->queue->done + stream->queue->pending.size()};
}

void run_up_to(const mark &end) {
    if (!end.queue || end.queue->done >= end.done)
        return;
    // How a test pulls the card out of a running server.
    const char *fault_file = getenv("LAYERTAP_EMULATOR_FAULT_FILE");
    if (fault_file && access(fault_file, F_OK) == 0)
        lose_card("the fault file exists");
    device_access access;
    for (; end.queue->done < end.done && !is_lost(); end.queue->done++) {
        std::function<void()> work = std::move(end.queue->pending.front());
        end.queue->pending.pop_front();
        work();
    }
    check_some_guards();
}

// For a call that a graph cannot record.
cudaError_t unrecorded_call(const std::function<void()> &body) {
    return api_call([&] {
        if (spoils_recording())
            return cudaErrorStreamCaptureUnsupported;
        body();
        return cudaSuccess;
    });
}

} // namespace

void queue(cudaStream_t stream, std::function<void()> work) {
    if (stream->recording)
        stream->recording->push_back(std::move(work));
    else
        stream->queue->pending.push_back(std::move(work));
}

void queue_launch(cudaStream_t stream, const char *what, std::function<void()> work) {
    if (!stream->recording)
        write_ledger("launch", what);
    queue(stream, std::move(work));
}

void finish_all_streams() {
    for (cudaStream_t stream : streams)
        run_up_to(end_of(stream));
}

bool spoils_recording() {
    if (recording_stream)
        recording_stream->spoiled = true;
    return recording_stream;
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    return unrecorded_call([&] { streams.insert(*stream = new emulated_stream); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return cleanup_call([&] {
        run_up_to(end_of(stream));
        stream->queue->pending.clear();
        streams.erase(stream);
        delete stream;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return unrecorded_call([&] {
        write_ledger("wait", "stream");
        run_up_to(end_of(stream));
    });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return unrecorded_call([&] { queue(stream, [at = event->at] { run_up_to(at); }); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return unrecorded_call([&] {
        *event = new emulated_event{{}, (flags & cudaEventBlockingSync) != 0};
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return cleanup_call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return unrecorded_call([&] { event->at = end_of(stream); });
}

// Without cudaEventBlockingSync a card's driver spins while it waits, so the emulator refuses.
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (!event->blocking)
        return api_call([] { return cudaErrorInvalidValue; });
    return unrecorded_call([&] {
        write_ledger("wait", "event");
        run_up_to(event->at);
    });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    return unrecorded_call([&] {
        stream->recording = std::make_shared<work_list>();
        stream->spoiled = false;
        recording_stream = stream;
    });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return api_call([&] {
        if (recording_stream != stream)
            return cudaErrorInvalidValue;
        recording_stream = nullptr;
        std::shared_ptr<work_list> work = std::move(stream->recording);
        *graph = stream->spoiled ? nullptr : new emulated_graph{work};
        return stream->spoiled ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long) {
    if (setting("GRAPHS", 1) == 0)
        return cudaErrorMemoryAllocation;
    return unrecorded_call([&] { *runnable = new emulated_graph(*graph); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    return unrecorded_call([&] {
        write_ledger("graph", "replay");
        queue(stream, [work = runnable->work] {
            for (size_t i = 0; i < work->size() && !is_lost(); i++)
                (*work)[i]();
        });
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return cleanup_call([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
    return cudaGraphDestroy(runnable);
}
