// Streams, events, captures and the clock.
//
// Kernels run at once. An upload on a side stream lands only when something waits for it, and its target reads as NaN
// until then. Each stream knows how far it has waited for the others, so work that could overlap counts as a race.
#include <driver_types.h>

#include <cstring>
#include <deque>
#include <map>

#include "card.h"
#include "python.h"

namespace {

const size_t REMEMBERED_USES = 4096;
// Any two events are this far apart until a test sets the clock. Benchmarks repeat long work less often.
const float TIE_MS = 100;

// For each stream, the last of its work that is known to be finished.
using Progress = std::map<Handle, long>;

struct Use {
  Handle stream;
  long tick;
  char* start;
  size_t size;
  bool overlaps(char* other, size_t length) const { return start < other + length && other < start + size; }
};

struct Upload : Use {
  std::vector<char> data;
};

struct Stream {
  Progress waited;
  std::shared_ptr<Graph> capture;
  // How often its cuBLAS workspace has been freed.
  long workspace = 0;
};

struct Event {
  Progress after;
  double time;
  std::weak_ptr<Graph> capture;
};

struct Queues {
  std::map<Handle, Stream> streams;
  std::map<Handle, Event> events;
  std::map<Handle, std::shared_ptr<Graph>> graphs;
  std::deque<Upload> uploads;
  std::deque<Use> uses;
  Progress finished;
  Use last_kernels[MAX_CARDS] = {};
  long tick = 0;
  double time = 0;
  bool is_timed = false;
};

Queues& queues() {
  static auto& instance = *new Queues;
  return instance;
}

Stream& state_of(Handle stream) { return queues().streams[resolved(stream)]; }

Progress progress_of(Handle stream) {
  Progress progress = state_of(stream).waited;
  progress[resolved(stream)] = queues().tick;
  return progress;
}

void wait(Progress& waiting, const Progress& awaited) {
  for (auto [stream, tick] : awaited) waiting[stream] = std::max(waiting[stream], tick);
  std::erase_if(queues().uploads, [&](const Upload& upload) {
    auto found = awaited.find(upload.stream);
    if (found == awaited.end() || upload.tick > found->second) return false;
    return memcpy(upload.start, upload.data.data(), upload.size), true;
  });
}

int finish(const Progress& progress) {
  card_count("syncs", 1);
  return wait(queues().finished, progress), OK;
}

// Waiting for work that is only being recorded spoils its capture.
int invalidate(Graph& capture) { return capture.is_invalid = true, IN_CAPTURE; }

// Whether the stream's next work is free to run at the same time as an earlier one.
bool is_beside(Handle stream, const Use& use) {
  auto& q = queues();
  return use.stream != resolved(stream) && use.tick > std::max(state_of(stream).waited[use.stream], q.finished[use.stream]);
}

int copy(char* to, const char* from, size_t size, Handle stream) {
  LOCKED;
  auto& q = queues();
  stream = resolved(stream);
  bool is_upload = card_owns(to) && !card_owns(from), is_side = !is_default(stream);
  int card = card_of(stream);
  if ((card_owns(to) || card_owns(from)) && card_owner(to) != card && card_owner(from) != card) return fail(OTHER_CARD);
  if (int status = card_capture_status(stream)) return fail(status);
  if (Graph* graph = capture_of(stream)) return graph->work.push_back([=] { return memmove(to, from, size), OK; }), OK;
  card_count(!is_upload ? "copies" : is_side ? "side_uploads" : "uploads", 1);
  if (is_upload) card_count(is_beside(stream, q.last_kernels[card]) ? "overlapped_bytes" : "serial_bytes", size);
  if (!computes()) {
    if (!card_owns(to)) memset(to, 0, size);
    return OK;
  }
  if (is_upload && is_side) {
    claim(stream, to, size);
    q.uploads.push_back({{stream, ++q.tick, to, size}, {from, from + size}});
    return memset(to, 0xff, size), OK;
  }
  card_use(stream, (char*)from, size);
  card_use(stream, to, size);
  return memmove(to, from, size), OK;
}

}  // namespace

Graph* capture_of(Handle stream) {
  LOCKED;
  return state_of(stream).capture.get();
}

API int card_capture_status(Handle stream) {
  Graph* capture = capture_of(stream);
  return capture && capture->is_invalid ? INVALIDATED : OK;
}

int finish_all(int card) {
  LOCKED;
  Progress all;
  for (auto& [stream, _] : queues().streams)
    if (card_of(stream) == card) wait(all, progress_of(stream));
  std::erase_if(queues().uses, [=](const Use& use) { return card_of(use.stream) == card; });
  return finish(all);
}

void note_kernel(Handle stream) {
  LOCKED;
  stream = resolved(stream);
  queues().last_kernels[card_of(stream)] = {stream, ++queues().tick};
}

void claim(Handle stream, char* start, size_t size) {
  LOCKED;
  auto& q = queues();
  for (Use& use : q.uses) {
    if (!use.overlaps(start, size)) continue;
    if (is_beside(stream, use)) card_count("races", 1);
    use.start = nullptr, use.size = 0;
  }
  std::erase_if(q.uploads, [&](const Upload& upload) {
    return start <= upload.start && upload.start + upload.size <= start + size;
  });
}

API void card_use(Handle stream, char* start, size_t size) {
  LOCKED;
  auto& q = queues();
  stream = resolved(stream);
  if (!q.uploads.empty()) wait(state_of(stream).waited, {{stream, q.tick}});
  for (const Upload& upload : q.uploads)
    if (upload.overlaps(start, size)) card_count("races", 1);
  q.uses.push_back({stream, ++q.tick, start, size});
  if (q.uses.size() > REMEMBERED_USES) q.uses.pop_front();
}

API bool card_is_capturing(Handle stream) { return capture_of(stream); }

API void card_capture(Handle stream, long work) {
  LOCKED;
  capture_of(stream)->work.push_back([work] { return python.replay(work); });
}

API void card_set_timed(bool is_timed) { queues().is_timed = is_timed; }
API void card_advance(double ms) { queues().time += ms; }

API int cudaMemcpyAsync(char* to, const char* from, size_t size, int, Handle stream) {
  return copy(to, from, size, stream);
}
API int cudaMemcpyPeerAsync(char* to, int, const char* from, int, size_t size, Handle stream) {
  return copy(to, from, size, stream);
}
API int cudaMemcpy(char* to, const char* from, size_t size) { return copy(to, from, size, nullptr); }
API int cuMemcpyHtoDAsync(char* to, const char* from, size_t size, Handle stream) {
  return copy(to, from, size, stream);
}
API int cuMemcpyDtoHAsync(char* to, const char* from, size_t size, Handle stream) {
  return copy(to, from, size, stream);
}

API int cudaMemsetAsync(char* to, int value, size_t size, Handle stream) {
  LOCKED;
  auto fill = [=] { return computes() && memset(to, value, size), OK; };
  if (Graph* graph = capture_of(stream)) return graph->work.push_back(fill), OK;
  return card_count("copies", 1), card_use(stream, to, size), fill();
}

API int cudaEventRecord(Handle event, Handle stream) {
  LOCKED;
  if (card_of(event) != card_of(resolved(stream))) return fail(OTHER_CARD);
  return queues().events[event] = {progress_of(stream), queues().time, state_of(stream).capture}, OK;
}
API int cudaEventRecordWithFlags(Handle event, Handle stream) { return cudaEventRecord(event, stream); }
API int cuEventRecord(Handle event, Handle stream) { return cudaEventRecord(event, stream); }

API int cudaEventDestroy(Handle event) {
  LOCKED;
  return queues().events.erase(event), OK;
}

API int cudaStreamWaitEvent(Handle stream, Handle event) {
  LOCKED;
  auto& q = queues();
  // A stream that waits for captured work joins the capture.
  if (auto graph = q.events[event].capture.lock())
    for (auto& [_, other] : q.streams)
      if (other.capture == graph) state_of(stream).capture = graph;
  return wait(state_of(stream).waited, q.events[event].after), OK;
}

API int cudaEventSynchronize(Handle event) {
  LOCKED;
  return finish(queues().events[event].after);
}
API int cuEventSynchronize(Handle event) { return cudaEventSynchronize(event); }

API int cudaEventQuery(Handle event) {
  LOCKED;
  return wait(queues().finished, queues().events[event].after), OK;
}

API int cudaEventElapsedTime(float* ms, Handle start, Handle end) {
  LOCKED;
  auto& q = queues();
  if (card_of(start) != card_of(end)) return fail(OTHER_CARD);
  return *ms = q.is_timed ? q.events[end].time - q.events[start].time : TIE_MS, OK;
}

API int cudaStreamSynchronize(Handle stream) {
  LOCKED;
  Graph* capture = capture_of(stream);
  return capture ? fail(invalidate(*capture)) : finish(progress_of(stream));
}

// The runtime's last error knows nothing of a call to the driver.
API int cuCtxSynchronize() {
  LOCKED;
  int status = OK;
  for (auto& [stream, state] : queues().streams)
    if (state.capture && card_of(stream) == current_card()) status = invalidate(*state.capture);
  return status ? status : finish_all();
}
API int cudaDeviceSynchronize() { return noted(cuCtxSynchronize()); }

API int cudaStreamBeginCapture(Handle stream) {
  LOCKED;
  auto& capture = state_of(stream).capture = std::make_shared<Graph>();
  capture->stream = resolved(stream);
  return capture->id = card_count("captures", 1), OK;
}
API int cuStreamBeginCapture_v2(Handle stream) { return cudaStreamBeginCapture(stream); }

API int cuStreamEndCapture(Handle stream, Handle* made) {
  LOCKED;
  auto graph = state_of(stream).capture;
  for (auto& [_, joined] : queues().streams)
    if (joined.capture == graph) joined.capture = nullptr;
  *made = nullptr;
  if (!graph) return INVALID;
  if (graph->is_invalid) return card_count("invalidated", 1), INVALIDATED;
  return queues().graphs[*made = new_handle()] = graph, OK;
}
API int cudaStreamEndCapture(Handle stream, Handle* made) { return noted(cuStreamEndCapture(stream, made)); }

API int cudaStreamIsCapturing(Handle stream, int* status) {
  return *status = card_capture_status(stream) ? cudaStreamCaptureStatusInvalidated : card_is_capturing(stream), OK;
}
API int cuStreamIsCapturing(Handle stream, int* status) { return cudaStreamIsCapturing(stream, status); }

API int cudaStreamGetCaptureInfo(Handle stream, int* status, long* id, Handle* graph) {
  Graph* capture = capture_of(stream);
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  return cudaStreamIsCapturing(stream, status);
}

API int cudaGraphGetNodes(Handle, Handle, size_t* count) { return *count = 1, OK; }

API int cudaGraphInstantiateWithFlags(Handle* made, Handle graph) {
  LOCKED;
  return queues().graphs[*made = new_handle()] = queues().graphs[graph], OK;
}

API int cudaGraphDestroy(Handle graph) {
  LOCKED;
  return queues().graphs.erase(graph), OK;
}

// Some releases of torch free the workspace of a graph's stream with that graph, whichever others use it.
API int cudaGraphExecDestroy(Handle graph) {
  LOCKED;
  if (auto found = queues().graphs.find(graph); found != queues().graphs.end() && found->second)
    queues().streams[found->second->stream].workspace++;
  return cudaGraphDestroy(graph);
}

API long card_workspace(Handle stream) {
  LOCKED;
  return state_of(stream).workspace;
}

API int cudaGraphLaunch(Handle handle, Handle stream) {
  std::shared_ptr<Graph> graph;
  {
    LOCKED;
    graph = queues().graphs.at(handle);
  }
  if (card_of(graph->stream) != card_of(resolved(stream))) return fail(OTHER_CARD);
  if (int status = provide_for(*graph)) return fail(status);
  card_count("replays", 1);
  if (!computes()) return OK;
  python.begin_replay(stream);
  for (auto& work : graph->work)
    if (work()) return fail(FAULT);
  return OK;
}
