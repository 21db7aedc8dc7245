// Keeps the memory of freed activations, so that the next step does not fault it in again page by page.
//
// It stands in for torch's CPU allocator, because convolutions allocate their own results. Only a thread inside a
// graph is served; all else goes to the allocator that was there, which is put back when nothing needs the pool.
// One address range, handed out first fit, makes all graphs and resolutions share the same pages.
#include <c10/core/Allocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace {

constexpr size_t kUnit = 64 << 10;
constexpr size_t kSmallest = 128 << 10;
// For a tensor of this size, idle pages are given up so that the process's peak does not grow: those in gaps too small
// for it, and those that would lie unused while the host makes it between graphs.
constexpr size_t kLarge = 48 << 20;
constexpr int kMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

enum Unit : char { kUntouched, kIdle, kUsed };

thread_local int depth = 0;

class Pool final : public c10::Allocator {
 public:
  static Pool& get() {
    static Pool* pool = new Pool();  // Never destroyed: tensors may outlive static destructors.
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = depth && bytes >= kSmallest ? take((bytes + kUnit - 1) / kUnit) : nullptr;
    if (block) return {block, block, &give_back, c10::Device(c10::DeviceType::CPU)};
    if (bytes >= kLarge) {
      std::lock_guard<std::mutex> hold(mutex_);
      shed(bytes / kUnit);
    }
    return previous_->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  void enter() {
    std::lock_guard<std::mutex> hold(mutex_);
    depth++;
    users_++;
    if (base_ && c10::GetAllocator(c10::DeviceType::CPU) == previous_) c10::SetAllocator(c10::DeviceType::CPU, this);
  }

  void leave() {
    std::lock_guard<std::mutex> hold(mutex_);
    depth--;
    users_--;
    step_aside();
  }

  // Counts the pages that are kept but not in use, and optionally returns them to the system.
  int64_t idle(bool release) {
    std::lock_guard<std::mutex> hold(mutex_);
    const size_t units = count(kIdle);
    if (release) shed(units), most_used_ = 0;
    return units * kUnit;
  }

 private:
  Pool() : previous_(c10::GetAllocator(c10::DeviceType::CPU)) {
    capacity_ = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / kUnit;
    base_ = previous_->raw_deleter() ? map(nullptr, capacity_ * kUnit) : nullptr;
    // A forked child must not find the lock held by a thread that it does not have.
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  static char* map(char* at, size_t bytes) {
    void* range = mmap(at, bytes, PROT_READ | PROT_WRITE, kMapping | (at ? MAP_FIXED : 0), -1, 0);
    if (range == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(range, bytes, MADV_HUGEPAGE);
#endif
    return static_cast<char*>(range);
  }

  void* take(size_t units) {
    std::lock_guard<std::mutex> hold(mutex_);
    size_t start = 0;
    for (auto [first, length] : used_) {
      if (first - start >= units) break;
      start = first + length;
    }
    if (units > capacity_ - start) return nullptr;
    used_[start] = units;
    if (units_.size() < start + units) units_.resize(start + units);
    std::fill_n(units_.begin() + start, units, kUsed);
    in_use_ += units;
    most_used_ = std::max(most_used_, in_use_);
    if (units * kUnit >= kLarge) shed(std::max(in_use_ + count(kIdle), most_used_) - most_used_);
    return base_ + start * kUnit;
  }

  size_t count(Unit state) const { return std::count(units_.begin(), units_.end(), state); }

  // Returns up to this many idle units to the system, the highest first.
  void shed(size_t units) {
    for (size_t end = units_.size(); end && units;) {
      size_t start = end;
      for (; start && units && units_[start - 1] == kIdle; units--) units_[--start] = kUntouched;
      if (start < end) map(base_ + start * kUnit, (end - start) * kUnit);
      end = start < end ? start : end - 1;
    }
  }

  static void give_back(void* pointer) {
    Pool& pool = get();
    size_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(pool.base_);
    if (offset >= pool.capacity_ * kUnit) return pool.previous_->raw_deleter()(pointer);
    std::lock_guard<std::mutex> hold(pool.mutex_);
    const auto block = pool.used_.find(offset / kUnit);
    std::fill_n(pool.units_.begin() + block->first, block->second, kIdle);
    pool.in_use_ -= block->second;
    pool.used_.erase(block);
    pool.step_aside();
  }

  // Not while a block is out: oneDNN frees its buffers through whichever allocator is current.
  void step_aside() {
    if (!users_ && used_.empty() && c10::GetAllocator(c10::DeviceType::CPU) == this)
      c10::SetAllocator(c10::DeviceType::CPU, previous_);
  }

  c10::Allocator* previous_;
  char* base_;
  size_t capacity_, in_use_ = 0, most_used_ = 0;
  int users_ = 0;
  std::mutex mutex_;
  std::map<size_t, size_t> used_;
  std::vector<Unit> units_;
};

}  // namespace

extern "C" {
void kiln_pool_enter() { Pool::get().enter(); }
void kiln_pool_leave() { Pool::get().leave(); }
int64_t kiln_pool_bytes() { return Pool::get().idle(false); }
int64_t kiln_pool_release() { return Pool::get().idle(true); }
}
