// Flash attention on oneDNN's matmul micro-kernel, summed in float32. Torch's own goes through the BLAS library, which
// on some processors runs at a third of the speed.
//
// Scores are kept transposed, keys by queries. Every vector then runs along the queries, so no head width wastes lanes
// and the softmax needs no horizontal sums.

namespace {

constexpr int64_t kQueries = 64;
constexpr int64_t kKeys = 128;
constexpr int64_t kVectors = kQueries / Vec::size();

// In bfloat16 the micro-kernel wants each two rows of its second matrix interleaved. That matrix is therefore held in
// words the size of a float, and a transpose that moves words does the interleaving.
template <typename T>
constexpr int64_t kPerWord = sizeof(float) / sizeof(T);

// `sums` (rows by queries) becomes, or gains, `left` (rows by depth) times `words` (depth by queries).
template <typename T>
void multiply(int64_t rows, int64_t depth, const T* left, const float* words, bool add, float* sums) {
  brgemm(rows, kQueries, depth, depth, kQueries, kQueries, add, left, reinterpret_cast<const T*>(words), sums,
         kPerWord<T> > 1);
}

// Rounds two vectors of positive numbers to bfloat16, and puts each two side by side.
Vec pair(Vec first, Vec second) {
  using Bits = at::vec::Vectorized<int32_t>;
  const Bits low = at::vec::cast<int32_t>(first) + Bits(0x8000), high = at::vec::cast<int32_t>(second) + Bits(0x8000);
  return at::vec::cast<float>((low >> Bits(16)) | (high & Bits(~0xffff)));
}

// Turns a block of scores into words of weights, and rescales what earlier blocks have summed to the new maximum.
template <typename T>
void soften(float* scores, int64_t keys, float scale, Vec* highest, Vec* total, float* sums, int64_t value_width) {
  Vec top[kVectors], rescale[kVectors];
  std::copy_n(highest, kVectors, top);
  for (int64_t j = 0; j < keys; j++)
    for (int64_t c = 0; c < kVectors; c++) {
      float* at = scores + j * kQueries + c * Vec::size();
      const Vec score = Vec::loadu(at) * Vec(scale);
      score.store(at);
      top[c] = at::vec::clamp_min(score, top[c]);
    }
  for (int64_t c = 0; c < kVectors; c++) {
    rescale[c] = (highest[c] - top[c]).exp_u20();
    total[c] = total[c] * rescale[c];
    highest[c] = top[c];
  }
  for (int64_t c = 0; c < kVectors; c++) {
    Vec sum(0.f);
    float* column = scores + c * Vec::size();
    auto weigh = [&](int64_t j) {
      // The floor keeps weights clear of the denormal range, where multiplying is slow.
      const Vec weight = at::vec::clamp_min(Vec::loadu(column + j * kQueries) - top[c], Vec(-60.f)).exp_u20();
      sum = sum + weight;
      return weight;
    };
    for (int64_t j = 0; j < keys; j += kPerWord<T>) {
      Vec word = weigh(j);
      if constexpr (kPerWord<T> > 1) word = pair(word, j + 1 < keys ? weigh(j + 1) : Vec(0.f));
      word.store(column + j / kPerWord<T> * kQueries);
    }
    total[c] = total[c] + sum;
    for (int64_t d = 0; d < value_width; d++) {
      float* at = sums + d * kQueries + c * Vec::size();
      (Vec::loadu(at) * rescale[c]).store(at);
    }
  }
}

// `width` and `q_row` fill whole words. `packed` has room for the keys and values, their number filled up likewise.
template <typename T>
const char* attend(const T* q, const T* k, const T* v, T* packed, float* out, int64_t batch, int64_t heads,
                   int64_t queries, int64_t keys, int64_t width, int64_t value_width, int64_t q_batch, int64_t q_head,
                   int64_t q_row, int64_t k_batch, int64_t k_head, int64_t k_row, int64_t v_batch, int64_t v_head,
                   int64_t v_row, float scale) {
  constexpr int64_t per = kPerWord<T>;
  auto filled = [](int64_t count) { return ceil_div(count, per) * per; };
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
      T *block = packed + (head * filled(keys) + first) * both, *values = block + count * width;
      for (int64_t j = 0; j < count; j++)
        std::copy_n(k + b * k_batch + h * k_head + (first + j) * k_row, width, block + j * width);
      const T* from = v + b * v_batch + h * v_head + first * v_row;
      if constexpr (per == 1) {
        at::vec::transpose_mxn<float>(from, v_row, values, count, count, value_width);
      } else {
        for (int64_t j = 0, pitch = filled(count); j < pitch; j++)
          for (int64_t d = 0; d < value_width; d++) values[d * pitch + j] = j < count ? from[j * v_row + d] : T(0);
      }
    }
    std::vector<Vec> scratch;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < batch * heads * query_blocks; task++) try {
      const int64_t head = task / query_blocks, b = head / heads, h = head % heads;
      // In here, because an exception that leaves a parallel region ends the process.
      scratch.resize((both + kKeys) * kVectors);
      float* query = reinterpret_cast<float*>(scratch.data());
      float *sums = query + width * kQueries, *scores = query + both * kQueries;
      const int64_t row = task % query_blocks * kQueries, rows = std::min(kQueries, queries - row);
      std::fill_n(query, both * kQueries, 0.f);
      const float* words = reinterpret_cast<const float*>(q + b * q_batch + h * q_head + row * q_row);
      at::vec::transpose_mxn<float>(words, q_row / per, query, kQueries, rows, width / per);
      Vec highest[kVectors], total[kVectors];
      std::fill_n(highest, kVectors, Vec(std::numeric_limits<float>::lowest()));
      std::fill_n(total, kVectors, Vec(0.f));
      for (int64_t first = 0; first < keys; first += kKeys) {
        const int64_t count = std::min(kKeys, keys - first);
        const T *block = packed + (head * filled(keys) + first) * both, *values = block + count * width;
        multiply(count, width, block, query, false, scores);
        soften<T>(scores, count, scale, highest, total, sums, value_width);
        multiply(value_width, filled(count), values, scores, true, sums);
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

}  // namespace

#define DEFINE(name, T)                                                                                                \
  extern "C" const char* name(const T* q, const T* k, const T* v, T* packed, float* out, int64_t batch, int64_t heads, \
                              int64_t queries, int64_t keys, int64_t width, int64_t value_width, int64_t q_batch,      \
                              int64_t q_head, int64_t q_row, int64_t k_batch, int64_t k_head, int64_t k_row,           \
                              int64_t v_batch, int64_t v_head, int64_t v_row, float scale) {                           \
    return attend(q, k, v, packed, out, batch, heads, queries, keys, width, value_width, q_batch, q_head, q_row,       \
                  k_batch, k_head, k_row, v_batch, v_head, v_row, scale);                                              \
  }
DEFINE(kiln_attention, float)
DEFINE(kiln_attention_bfloat16, at::BFloat16)
