// Linear layers in float32 arithmetic.
//
// oneDNN's own matmul builds code for each number of rows and never frees it, which costs megabytes for each new
// resolution. These tiles have the same few shapes at any size.

namespace {

// One block of weights, transposed into panels, stays in the second-level cache while all rows pass by.
constexpr int64_t kPanel = 64, kOut = 2 * kPanel, kIn = Weights::kMostColumns, kRows = 48;
// Up to this many rows, as in a modulation layer, transposing the weights would take longer than multiplying.
constexpr int64_t kFewRows = 4;

float dot(const float* a, const float* b, int64_t count) {
  Vec sum(0.f);
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes) sum = at::vec::fmadd(Vec::loadu(a + k), Vec::loadu(b + k), sum);
  float total = at::vec::vec_reduce_all<float>(std::plus<Vec>(), sum);
  for (; k < count; k++) total += a[k] * b[k];
  return total;
}

void multiply_few(const float* x, Weights weights, const float* bias, float* y, int64_t rows, int64_t in, int64_t out) {
#pragma omp parallel for if (rows * in * out > kWorthThreads)
  for (int64_t o = 0; o < out; o++) {
    alignas(64) float widened[kIn];
    float sums[kFewRows] = {};
    for (int64_t k = 0; k < in; k += kIn) {
      const int64_t ins = std::min(kIn, in - k);
      const float* line = weights.line(o, k, ins, widened);
      for (int64_t row = 0; row < rows; row++) sums[row] += dot(x + row * in + k, line, ins);
    }
    for (int64_t row = 0; row < rows; row++) y[row * out + o] = bias ? sums[row] + bias[o] : sums[row];
  }
}

// `bias` may be null.
const char* multiply(const float* x, Weights weights, const float* bias, float* y, int64_t rows, int64_t in, int64_t out) {
  if (rows <= kFewRows) {
    multiply_few(x, weights, bias, y, rows, in, out);
    return nullptr;
  }
  const int64_t in_step = ceil_div(ceil_div(in, ceil_div(in, kIn)), kLanes) * kLanes, out_blocks = ceil_div(out, kOut);
  // A narrow layer is split by rows too, so that every thread has work.
  const int64_t span = ceil_div(ceil_div(rows, ceil_div(4 * omp_get_max_threads(), out_blocks)), kRows) * kRows;
  const int64_t tasks = ceil_div(rows, span) * out_blocks;
  std::atomic<bool> failed{false};
#pragma omp parallel if (tasks > 1 && (rows + kLanes) * in * out > kWorthThreads)
  {
    std::unique_ptr<Line[]> own(new (std::nothrow) Line[kOut * in_step / kLanes]);
    float* panels = reinterpret_cast<float*>(own.get());
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < tasks; task++) try {
      if (!panels) throw std::bad_alloc();
      const int64_t top = task / out_blocks * span, bottom = std::min(rows, top + span);
      const int64_t left = task % out_blocks * kOut, outs = std::min(kOut, out - left);
      for (int64_t k = 0; k < in; k += in_step) {
        const int64_t ins = std::min(in_step, in - k);
        for (int64_t o = 0; o < outs; o += kLanes)
          weights.transpose(left + o, std::min(kLanes, outs - o), k, ins, panels + (o - o % kPanel) * ins + o % kPanel, kPanel);
        for (int64_t row = top, count = kRows; row < bottom; row += count) {
          while (count > bottom - row) count /= 2;
          float* to = y + row * out + left;
          for (int64_t i = 0; i < count && bias && !k; i++) std::copy_n(bias + left, outs, to + i * out);
          for (int64_t o = 0; o < outs; o += kPanel)
            brgemm(count, std::min(kPanel, outs - o), ins, in, kPanel, out, bias || k, x + row * in + k, panels + o * ins, to + o, false);
        }
      }
    } catch (...) {
      failed = true;
    }
  }
  return failed ? "oneDNN could not run a linear layer" : nullptr;
}

}  // namespace

#define DEFINE(name, T)                                                                                            \
  extern "C" const char* name(const float* x, const T* weight, const float* bias, float* y, int64_t rows, int64_t in, \
                              int64_t out) {                                                                       \
    return multiply(x, Weights(weight, in), bias, y, rows, in, out);                                               \
  }
FOR_EACH_PRECISION(DEFINE, kiln_matmul)
DEFINE(kiln_matmul_int8, int8_t)
