// What the native kernels have in common. It is put in front of each one's source.
#include <torch/csrc/inductor/cpp_prefix.h>

#include <memory>
#include <vector>

// oneDNN's matmul micro-kernel: c (m by n) becomes, or gains, a (m by k) times b (k by n).
namespace at::native::cpublas {
void brgemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const float* a,
            const float* b, float* c, bool is_vnni);
void brgemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const at::BFloat16* a,
            const at::BFloat16* b, float* c, bool is_vnni);
}

namespace {

using Vec = at::vec::Vectorized<float>;
using at::native::cpublas::brgemm;

constexpr int64_t kLanes = Vec::size();
// Fewer multiplications than this take less time than waking another thread.
constexpr int64_t kWorthThreads = 1 << 20;

// Room for a vector. An array of `Vec` would be cleared first.
struct alignas(Vec) Line { float lanes[kLanes]; };

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A matrix of weights in any precision. A narrow one is widened a piece at a time, so no copy is ever whole.
class Weights {
 public:
  static constexpr int64_t kMostColumns = 1024;

  template <typename T>
  Weights(const T* data, int64_t pitch) : data_(data), pitch_(pitch), read_(&read<T>) {}

  // Writes up to kLanes rows, from `row` and `column` on, as the columns of `to`.
  void transpose(int64_t row, int64_t rows, int64_t column, int64_t columns, float* to, int64_t to_pitch) const {
    alignas(64) float widened[kLanes * kMostColumns];
    auto [from, pitch] = read_(data_, row * pitch_ + column, pitch_, rows, columns, widened);
    at::vec::transpose_mxn<float>(from, pitch, to, to_pitch, rows, columns);
  }

  // A piece of one row, either where it lies or in `widened`.
  const float* line(int64_t row, int64_t column, int64_t columns, float* widened) const {
    return read_(data_, row * pitch_ + column, pitch_, 1, columns, widened).first;
  }

 private:
  using Piece = std::pair<const float*, int64_t>;

  template <typename T>
  static Piece read(const void* data, int64_t start, int64_t pitch, int64_t rows, int64_t columns, float* widened) {
    const T* from = static_cast<const T*>(data) + start;
    if constexpr (std::is_same_v<T, float>) {
      return {from, pitch};
    } else {
      for (int64_t i = 0; i < rows; i++) at::vec::convert(from + i * pitch, widened + i * columns, columns);
      return {widened, columns};
    }
  }

  const void* data_;
  int64_t pitch_;
  decltype(&read<float>) read_;
};

}  // namespace

// Defines one function for each precision of the weights, with the endings that kernels.py knows.
#define FOR_EACH_PRECISION(DEFINE, name) DEFINE(name, float) DEFINE(name##_bfloat16, at::BFloat16) DEFINE(name##_float16, at::Half)
