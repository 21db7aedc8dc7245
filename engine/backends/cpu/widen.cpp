// Converts 8-bit floats through a table of their 256 values. Torch works each one out bit by bit, many times slower.
#include <cstdint>

namespace {

template <typename T>
void look_up(const uint8_t* __restrict from, const void* table, void* result, int64_t count) {
  const T* __restrict values = static_cast<const T*>(table);
  T* __restrict to = static_cast<T*>(result);
#pragma omp parallel for if (count > 1 << 16)
  for (int64_t i = 0; i < count; i++) to[i] = values[from[i]];
}

}  // namespace

// `width` is the size of a value in the table and in the result: 2 or 4 bytes.
extern "C" void kiln_widen(const uint8_t* from, const void* table, void* result, int64_t count, int64_t width) {
  (width == 2 ? look_up<uint16_t> : look_up<uint32_t>)(from, table, result, count);
}
