// What the cards say about themselves, their contexts, their errors and their counters.
#include <dlfcn.h>
#include <driver_types.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>
#include <string>

#include "card.h"

std::recursive_mutex& card_lock() {
  static auto& lock = *new std::recursive_mutex;
  return lock;
}

int setting(const char* name, int usual) {
  const char* text = getenv(name);
  return text ? atoi(text) : usual;
}

bool computes() {
  static const bool value = !setting("KILN_CARD_COUNT_ONLY", 0);
  return value;
}

Handle new_handle(int card) {
  static std::atomic<uintptr_t> last{0x1000};
  return Handle((last += MAX_CARDS) + card);
}

API long card_count(const char* name, long amount) {
  LOCKED;
  static auto& counts = *new std::map<std::string, long>;
  return counts[name] += amount;
}

static thread_local int last_error;
int fail(int status) { return last_error = status; }
API int cudaPeekAtLastError() { return last_error; }
API int cudaGetLastError() {
  int status = last_error;
  last_error = OK;
  return status;
}

API const char* cudaGetErrorString(int status) {
  switch (status) {
    case NO_MEMORY: return "out of memory";
    case NO_CARD: return "invalid device ordinal";
    case OTHER_CARD: return "invalid resource handle: it belongs to another card";
    case NO_FILE: return "file not found";
    case FAULT: return "a kernel failed on the mock card";
    case UNSUPPORTED: return "the mock card has no arithmetic for this kernel";
    case IN_CAPTURE: return "operation not permitted when stream is capturing";
    case INVALIDATED: return "operation failed due to a previous error during capture";
    default: return "invalid argument";
  }
}
API const char* cudaGetErrorName(int status) { return cudaGetErrorString(status); }
API int cuGetErrorString(int status, const char** text) { return *text = cudaGetErrorString(status), OK; }

// KILN_CARD_SM has one for each card, with commas between them.
static const std::vector<int>& capabilities() {
  static const auto& values = *[] {
    auto* found = new std::vector<int>;
    std::stringstream text(getenv("KILN_CARD_SM") ?: "89");
    for (std::string each; getline(text, each, ',');) found->push_back(stoi(each));
    return found;
  }();
  return values;
}
static bool exists(int card) { return card >= 0 && card < capabilities().size(); }

static thread_local int current;
int current_card() { return current; }

static bool has_context[MAX_CARDS];
static Handle context_of(int card) { return Handle(uintptr_t(4 * MAX_CARDS + card)); }
// KILN_CARD_FULL stands for a card with no room for this process.
int open_context(int card) {
  return (has_context[card] = has_context[card] || !setting("KILN_CARD_FULL", 0)) ? OK : fail(NO_MEMORY);
}
API int cudaSetDevice(int card) { return exists(card) ? open_context(current = card) : fail(NO_CARD); }
API int cudaGetDevice(int* card) { return *card = current, OK; }
API int cuCtxGetDevice(int* card) { return *card = current, OK; }
API int cuDeviceGet(int* card, int index) { return *card = index, exists(index) ? OK : NO_CARD; }
API int cuCtxGetCurrent(Handle* context) { return *context = has_context[current] ? context_of(current) : nullptr, OK; }
API int cuCtxSetCurrent(Handle context) { return current = card_of(context), OK; }
API int cuDevicePrimaryCtxRetain(Handle* context, int card) { return *context = context_of(card), open_context(card); }
API int cuDevicePrimaryCtxGetState(int card, unsigned* flags, int* active) {
  return *flags = 0, *active = has_context[card], OK;
}

// As on a T4, an RTX 3090, an RTX 4090, an H100 and an RTX 5090.
static int attribute(int which, int card) {
  int sm = capabilities().at(card);
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 2520000;
    case cudaDevAttrMemoryClockRate: return 10501000;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    case cudaDevAttrMultiProcessorCount: return sm == 75 ? 40 : sm == 86 ? 82 : sm == 90 ? 132 : sm == 120 ? 170 : 128;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return sm == 75 ? 1024 : sm == 90 ? 2048 : 1536;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return sm == 75 ? 65536 : sm == 90 ? 233472 : 102400;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return sm == 75 ? 65536 : sm == 90 ? 232448 : 101376;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 24;
    case cudaDevAttrComputeCapabilityMajor: return sm / 10;
    case cudaDevAttrComputeCapabilityMinor: return sm % 10;
    case cudaDevAttrMemoryPoolsSupported: return 1;
    case cudaDevAttrL2CacheSize: return 4096;  // small, because Inductor clears this much before each timing
    default: return 0;
  }
}
API int cudaDeviceGetAttribute(int* value, int which, int card) { return *value = attribute(which, card), OK; }
API int cuDeviceGetAttribute(int* value, int which, int card) { return *value = attribute(which, card), OK; }
API int cuDeviceGetName(char* name, int size, int card) {
  return snprintf(name, size, "NVIDIA mock sm_%d", capabilities().at(card)), OK;
}

API int cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  auto attribute = [=](int which) { return ::attribute(which, index); };
  *card = {};
  cuDeviceGetName(card->name, sizeof card->name, index);
  card->totalGlobalMem = capacity();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return OK;
}

API int cudaFuncGetAttributes(cudaFuncAttributes* kernel, Handle) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->binaryVersion = kernel->ptxVersion = capabilities()[current];
  return OK;
}

API int cuFuncGetAttribute(int* value, int which, Handle) {
  enum { MAX_THREADS = 0, REGISTERS = 4 };
  return *value = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0, OK;
}

API int cudaDeviceGetStreamPriorityRange(int* low, int* high) { return *low = 0, *high = -3, OK; }

#define ANSWERS(name, value) \
  API int name(int* answer) { return *answer = value, OK; }
ANSWERS(cudaGetDeviceCount, capabilities().size())
ANSWERS(cuDeviceGetCount, capabilities().size())
ANSWERS(cudaDeviceCanAccessPeer, 0)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
ANSWERS(cuDriverGetVersion, 13000)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 4)

#define MAKES(name) \
  API int name(Handle* made) { return *made = new_handle(), OK; }
MAKES(cudaStreamCreate)
MAKES(cudaStreamCreateWithFlags)
MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreate)
MAKES(cudaEventCreateWithFlags)
MAKES(cuEventCreate)
MAKES(__cudaGetKernel)
MAKES(cublasCreate_v2)
MAKES(cublasLtCreate)
MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate)

API int cudaDeviceGetDefaultMemPool(Handle* pool, int card) { return *pool = new_handle(card), OK; }

API Handle* __cudaRegisterFatBinary(Handle) {
  static Handle binary;
  return &binary;
}

static int does_nothing() { return OK; }

API int cuGetProcAddress(const char* name, void** function, int, uint64_t flags) {
  const uint64_t per_thread_stream = 2;
  *function = nullptr;
  for (const char* ending : {flags == per_thread_stream ? "_ptsz" : "", "", "_v2"})
    if (!*function) *function = dlsym(RTLD_DEFAULT, (std::string(name) + ending).c_str());
  if (!*function) *function = (void*)does_nothing;
  return OK;
}

API int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t flags, int* status) {
  if (status) *status = OK;
  return cuGetProcAddress(name, function, 0, flags);
}
