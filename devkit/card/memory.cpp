// The cards' memory is the process's own. What is freed reads as NaN, and what is unmapped faults.
#include <driver_types.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "card.h"

namespace {

const size_t ALIGNMENT = 512, PAGE = 4096, LARGE = 1 << 22, MAPPING_ALIGNMENT = 1 << 25, SPACE = size_t(1) << 44;

struct Block {
  size_t size;
  // A captured block is only an address, which its graph keeps also after the block was freed.
  bool pooled, captured, freed;
  Graph* graph;
};

struct Card {
  std::map<size_t, std::vector<char*>> freed;
  size_t used = 0, pooled = 0, most_pooled = 0;
  // What all graphs share. It stays until it is trimmed, and `outliving` is the part that their tensors still use.
  size_t for_graphs = 0, outliving = 0;
};

struct Pages {
  size_t size;
  int card;
};

struct Memory {
  // Addresses are never given back, so that a stale one stays readable and is known to be the card's.
  char* start = (char*)mmap(nullptr, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* unused = start;
  std::map<char*, Block> live;
  std::map<char*, size_t> pinned;
  Card cards[MAX_CARDS];
  // The card of the addresses from each of these to the next.
  std::map<const void*, int> owners{{start, 0}};
  // Physical pages are parts of one file, because comfy_aimdo maps one at several addresses.
  int pages = memfd_create("mock-card", MFD_CLOEXEC);
  size_t pages_end = PAGE;
  std::map<size_t, Pages> made;
};

Memory& memory() {
  static auto& instance = *new Memory;
  return instance;
}

Card& card(int index) { return memory().cards[index]; }

size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

char* reserve(size_t size, size_t alignment, int owner) {
  char* address = (char*)rounded(size_t(memory().unused), alignment);
  memory().unused = address + rounded(size, PAGE);
  memory().owners[address] = owner;
  return address;
}

int take(char** address, size_t size, bool pooled, Handle stream) {
  LOCKED;
  int owner = card_of(resolved(stream));
  auto& m = card(owner);
  Graph* graph = pooled ? capture_of(stream) : nullptr;
  size = rounded(std::max(size, ALIGNMENT), ALIGNMENT);
  if (graph && graph->is_invalid) return INVALIDATED;
  if (open_context(owner) || (!graph && m.used + size > capacity())) return NO_MEMORY;
  if (auto& alike = m.freed[size]; alike.empty()) {
    mprotect(*address = reserve(size, PAGE, owner), size, PROT_READ | PROT_WRITE);
  } else {
    *address = alike.back();
    alike.pop_back();
  }
  memory().live[*address] = {size, pooled, graph != nullptr, false, graph};
  if (graph) {
    graph->memory.push_back(*address);
    graph->peak = std::max(graph->peak, graph->unfreed += size);
    m.outliving += size;
  } else {
    m.used += size;
    m.most_pooled = std::max(m.most_pooled, m.pooled += pooled * size);
  }
  return OK;
}

void give_back(char* address) {
  auto& m = card(card_owner(address));
  Block block = memory().live.extract(address).mapped();
  // Large blocks read as zeros instead, or the process would keep their pages.
  if (block.size >= LARGE)
    madvise(address, block.size, MADV_DONTNEED);
  else if (computes())
    memset(address, 0xff, block.size);
  m.freed[block.size].push_back(address);
  if (block.captured) return;
  m.used -= block.size;
  m.pooled -= block.pooled * block.size;
}

int release(char* address, Handle stream) {
  LOCKED;
  auto found = memory().live.find(address);
  if (found == memory().live.end()) return address ? INVALID : OK;
  if (int status = card_capture_status(stream)) return status;
  Block& block = found->second;
  block.freed = true;
  card(card_owner(address)).outliving -= block.captured * block.size;
  if (block.graph) {
    block.graph->unfreed -= block.size;
  } else {
    claim(stream, address, block.size);
    give_back(address);
  }
  return OK;
}

}  // namespace

Graph::~Graph() {
  LOCKED;
  for (char* address : memory) {
    Block& block = ::memory().live[address];
    block.graph = nullptr;
    if (block.freed) give_back(address);
  }
}

int provide_for(Graph& graph) {
  LOCKED;
  auto& m = card(card_of(graph.stream));
  size_t more = std::max(m.outliving - graph.unfreed + graph.peak, m.for_graphs) - m.for_graphs;
  if (m.used + more > capacity()) return NO_MEMORY;
  return m.used += more, m.for_graphs += more, OK;
}

size_t capacity() {
  static const size_t value = size_t(setting("KILN_CARD_MIB", 24564)) << 20;
  return value;
}

API bool card_owns(const void* address) { return address >= memory().start && address < memory().start + SPACE; }

API int card_owner(const void* address) {
  LOCKED;
  return card_owns(address) ? std::prev(memory().owners.upper_bound(address))->second : -1;
}

// comfy_aimdo patches these six in place, and sees all of torch's allocations through them.
API int cuMemAlloc_v2(char** address, size_t size) { return take(address, size, false, nullptr); }
API int cuMemAllocAsync(char** address, size_t size, Handle stream) { return take(address, size, true, stream); }
API int cuMemAllocAsync_ptsz(char** address, size_t size, Handle stream) { return take(address, size, true, stream); }
API int cuMemFree_v2(char* address) { return finish_all(std::max(card_owner(address), 0)), release(address, nullptr); }
API int cuMemFreeAsync(char* address, Handle stream) { return release(address, stream); }
API int cuMemFreeAsync_ptsz(char* address, Handle stream) { return release(address, stream); }

API int cudaMalloc(char** address, size_t size) { return noted(cuMemAlloc_v2(address, size)); }
API int cudaMallocAsync(char** address, size_t size, Handle stream) {
  return noted(cuMemAllocAsync(address, size, stream));
}
API int cudaFree(char* address) { return address ? noted(cuMemFree_v2(address)) : open_context(); }
API int cudaFreeAsync(char* address, Handle stream) { return noted(cuMemFreeAsync(address, stream)); }

API int cuMemGetInfo(size_t* free, size_t* total) {
  return *total = capacity(), *free = capacity() - card(current_card()).used, open_context();
}
API int cudaMemGetInfo(size_t* free, size_t* total) { return cuMemGetInfo(free, total); }
API int cuDeviceTotalMem(size_t* total, int) { return *total = capacity(), OK; }

API int cuDeviceGetGraphMemAttribute(int index, int which, uint64_t* value) {
  auto& m = card(index);
  return *value = which >= cudaGraphMemAttrReservedMemCurrent ? m.for_graphs : std::min(m.outliving, m.for_graphs), OK;
}
API int cudaDeviceGetGraphMemAttribute(int index, int which, uint64_t* value) {
  return cuDeviceGetGraphMemAttribute(index, which, value);
}
API int cuDeviceGraphMemTrim(int index) {
  LOCKED;
  auto& m = card(index);
  size_t unused = m.for_graphs - std::min(m.outliving, m.for_graphs);
  return m.used -= unused, m.for_graphs -= unused, OK;
}

API int cudaMemPoolGetAttribute(Handle pool, int which, uint64_t* value) {
  auto& m = card(card_of(pool));
  bool is_high = which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh;
  if (which >= cudaMemPoolAttrReleaseThreshold) *value = is_high ? m.most_pooled : m.pooled;
  return OK;
}
API int cudaMemPoolSetAttribute(Handle pool, int which) {
  auto& m = card(card_of(pool));
  if (which == cudaMemPoolAttrUsedMemHigh) m.most_pooled = m.pooled;
  return OK;
}

API int cuMemAddressReserve(char** address, size_t size) {
  LOCKED;
  return *address = reserve(size, MAPPING_ALIGNMENT, current_card()), OK;
}

struct Wanted {
  int type, handle_types, place, card;
};

API int cuMemCreate(size_t* offset, size_t size, const Wanted* wanted) {
  LOCKED;
  auto& m = memory();
  if (card(wanted->card).used + size > capacity() || ftruncate(m.pages, m.pages_end + size)) return NO_MEMORY;
  m.made[*offset = m.pages_end] = {size, wanted->card};
  m.pages_end += size;
  card(wanted->card).used += size;
  return OK;
}

API int cuMemRelease(size_t offset) {
  LOCKED;
  auto& m = memory();
  auto [size, owner] = m.made.extract(offset).mapped();
  card(owner).used -= size;
  return fallocate(m.pages, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) ? INVALID : OK;
}

API int cuMemMap(char* address, size_t size, size_t, size_t offset) {
  LOCKED;
  auto& owners = memory().owners;
  owners.erase(owners.lower_bound(address), owners.lower_bound(address + size));
  owners[address] = memory().made.at(offset).card;
  return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory().pages, offset) == address
             ? OK
             : INVALID;
}

API int cuMemUnmap(char* address, size_t size) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == address
             ? OK
             : INVALID;
}

API int cudaHostRegister(char* address, size_t size) {
  LOCKED;
  return memory().pinned[address] = size, OK;
}
API int cudaHostUnregister(char* address) {
  LOCKED;
  return memory().pinned.erase(address), OK;
}
API int cudaHostAlloc(char** address, size_t size) {
  *address = (char*)aligned_alloc(PAGE, rounded(size, PAGE));
  return *address ? cudaHostRegister(*address, size) : fail(NO_MEMORY);
}
API int cudaFreeHost(char* address) { return cudaHostUnregister(address), free(address), OK; }
API int cuMemAllocHost(char** address, size_t size) { return cudaHostAlloc(address, size); }
API int cuMemFreeHost(char* address) { return cudaFreeHost(address); }

API int cudaPointerGetAttributes(cudaPointerAttributes* answer, char* address) {
  LOCKED;
  auto after = memory().pinned.upper_bound(address);
  bool is_pinned = after != memory().pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
  *answer = {};
  answer->device = std::max(card_owner(address), 0);
  answer->type = card_owns(address) ? cudaMemoryTypeDevice
                 : is_pinned        ? cudaMemoryTypeHost
                                    : cudaMemoryTypeUnregistered;
  return OK;
}

// Triton's launchers ask for each pointer's address on the card.
API int cuPointerGetAttribute(char** answer, int, char* address) {
  return *answer = address, card_owns(address) ? OK : INVALID;
}
