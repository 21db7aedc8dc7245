// Flash attention in float32 on oneDNN's matmul micro-kernel. Torch's own goes through the BLAS library, which on some
// processors runs at a third of the speed.
//
// Scores are kept transposed, keys by queries. Every vector then runs along the queries, so no head width wastes lanes
// and the softmax needs no horizontal sums.

namespace {

constexpr int64_t kQueries = 64;
constexpr int64_t kKeys = 128;
constexpr int64_t kVectors = kQueries / Vec::size();

// Turns a block of scores into weights, and rescales what earlier blocks have summed to the new maximum.
void soften(float* scores, int64_t keys, Vec* highest, Vec* total, float* sums, int64_t value_width) {
  Vec top[kVectors], rescale[kVectors];
  std::copy_n(highest, kVectors, top);
  for (int64_t j = 0; j < keys; j++)
    for (int64_t c = 0; c < kVectors; c++)
      top[c] = at::vec::clamp_min(Vec::loadu(scores + j * kQueries + c * Vec::size()), top[c]);
  for (int64_t c = 0; c < kVectors; c++) {
    rescale[c] = (highest[c] - top[c]).exp_u20();
    total[c] = total[c] * rescale[c];
    highest[c] = top[c];
  }
  for (int64_t c = 0; c < kVectors; c++) {
    Vec sum(0.f);
    for (int64_t j = 0; j < keys; j++) {
      float* at = scores + j * kQueries + c * Vec::size();
      // The floor keeps weights clear of the denormal range, where multiplying is slow.
      Vec weight = at::vec::clamp_min(Vec::loadu(at) - top[c], Vec(-60.f)).exp_u20();
      sum = sum + weight;
      weight.store(at);
    }
    total[c] = total[c] + sum;
    for (int64_t d = 0; d < value_width; d++) {
      float* at = sums + d * kQueries + c * Vec::size();
      (Vec::loadu(at) * rescale[c]).store(at);
    }
  }
}

}  // namespace

extern "C" const char* kiln_attention(const float* q, const float* k, const float* v, float* packed, float* out,
                                      int64_t batch, int64_t heads, int64_t queries, int64_t keys, int64_t width,
                                      int64_t value_width, int64_t q_batch, int64_t q_head, int64_t q_row,
                                      int64_t k_batch, int64_t k_head, int64_t k_row, int64_t v_batch, int64_t v_head,
                                      int64_t v_row, float scale) {
  const int64_t both = width + value_width;
  const int64_t key_blocks = (keys + kKeys - 1) / kKeys, query_blocks = (queries + kQueries - 1) / kQueries;
  std::atomic<bool> failed{false};
#pragma omp parallel if (batch * heads * query_blocks * kQueries * keys * both > kWorthThreads)
  {
    // Each block of keys is packed with its values, transposed, right behind it.
#pragma omp for
    for (int64_t task = 0; task < batch * heads * key_blocks; task++) {
      const int64_t head = task / key_blocks, b = head / heads, h = head % heads;
      const int64_t first = task % key_blocks * kKeys, count = std::min(kKeys, keys - first);
      float* block = packed + (head * keys + first) * both;
      for (int64_t j = 0; j < count; j++)
        std::copy_n(k + b * k_batch + h * k_head + (first + j) * k_row, width, block + j * width);
      at::vec::transpose_mxn<float>(v + b * v_batch + h * v_head + first * v_row, v_row, block + count * width, count,
                                    count, value_width);
    }
    std::vector<Vec> scratch((both + kKeys) * kVectors);
    float* query = reinterpret_cast<float*>(scratch.data());
    float *sums = query + width * kQueries, *scores = query + both * kQueries;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < batch * heads * query_blocks; task++) try {
      const int64_t head = task / query_blocks, b = head / heads, h = head % heads;
      const int64_t row = task % query_blocks * kQueries, rows = std::min(kQueries, queries - row);
      std::fill_n(query, both * kQueries, 0.f);
      at::vec::transpose_mxn<float>(q + b * q_batch + h * q_head + row * q_row, q_row, query, kQueries, rows, width);
      for (int64_t i = 0; i < width * kVectors; i++) scratch[i] = scratch[i] * Vec(scale);
      Vec highest[kVectors], total[kVectors];
      std::fill_n(highest, kVectors, Vec(std::numeric_limits<float>::lowest()));
      std::fill_n(total, kVectors, Vec(0.f));
      for (int64_t first = 0; first < keys; first += kKeys) {
        const int64_t count = std::min(kKeys, keys - first);
        const float* block = packed + (head * keys + first) * both;
        brgemm(count, kQueries, width, width, kQueries, kQueries, false, block, query, scores, false);
        soften(scores, count, highest, total, sums, value_width);
        brgemm(value_width, kQueries, count, count, kQueries, kQueries, true, block + count * width, scores, sums, false);
      }
      for (int64_t i = 0; i < value_width * kVectors; i++)
        scratch[width * kVectors + i] = scratch[width * kVectors + i] / total[i % kVectors];
      at::vec::transpose_mxn<float>(sums, kQueries, out + ((b * queries + row) * heads + h) * value_width,
                                    heads * value_width, value_width, rows);
    } catch (...) {
      failed = true;
    }
  }
  return failed ? "oneDNN could not run attention" : nullptr;
}
