// 3x3 convolution in float32 by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// Images are channels-last. Weights are transformed a block at a time as they are used, so no second copy is kept.

namespace {

constexpr int64_t kTiles = 128, kIn = 64, kOut = 64;
// Keeps the 36 planes from falling on the same cache sets.
constexpr int64_t kGap = 16;

inline void input_line(const Vec* d, int step, Vec* out) {
  const Vec two(2.f), four(4.f), five(5.f);
  const Vec a = d[4 * step] - four * d[2 * step], b = d[3 * step] - four * d[step];
  const Vec c = d[4 * step] - d[2 * step], e = two * (d[3 * step] - d[step]);
  out[0] = four * d[0] - five * d[2 * step] + d[4 * step];
  out[step] = a + b;
  out[2 * step] = a - b;
  out[3 * step] = c + e;
  out[4 * step] = c - e;
  out[5 * step] = four * d[step] - five * d[3 * step] + d[5 * step];
}

inline void weight_line(Vec g0, Vec g1, Vec g2, Vec* out, int step) {
  const Vec outer = (g0 + g2) * Vec(-1.f / 6), sixth = g1 * Vec(1.f / 6);
  const Vec weighted = g0 * Vec(1.f / 24) + g2 * Vec(1.f / 6), twelfth = g1 * Vec(1.f / 12);
  out[0] = g0 * Vec(0.25f);
  out[step] = outer - sixth;
  out[2 * step] = outer + sixth;
  out[3 * step] = weighted + twelfth;
  out[4 * step] = weighted - twelfth;
  out[5 * step] = g2;
}

inline void output_line(const Vec* m, int step, Vec* out) {
  const Vec a = m[step] + m[2 * step], b = m[step] - m[2 * step];
  const Vec c = m[3 * step] + m[4 * step], d = m[3 * step] - m[4 * step];
  out[0] = m[0] + a + c;
  out[step] = b + Vec(2.f) * d;
  out[2 * step] = a + Vec(4.f) * c;
  out[3 * step] = b + Vec(8.f) * d + m[5 * step];
}

struct Convolution {
  const float* image;
  Weights weights;
  const float* bias;
  float* result;
  int64_t height, width, in, out;

  int64_t across() const { return (width + 3) / 4; }
  int64_t tiles_per_image() const { return (height + 3) / 4 * across(); }

  void transform_input(int64_t tile, int64_t channel, float* to, int64_t plane) const {
    const int64_t n = tile / tiles_per_image(), top = tile % tiles_per_image() / across() * 4 - 1;
    const int64_t left = tile % across() * 4 - 1;
    for (int64_t c = 0; c < std::min(kIn, in - channel); c += kLanes) {
      Vec patch[36], half[36];
      for (int64_t y = top; y < top + 6; y++)
        for (int64_t x = left; x < left + 6; x++)
          patch[(y - top) * 6 + x - left] = y < 0 || y >= height || x < 0 || x >= width
              ? Vec(0.f) : Vec::loadu(image + ((n * height + y) * width + x) * in + channel + c);
      for (int i = 0; i < 6; i++) input_line(patch + i, 6, half + i);
      for (int i = 0; i < 36; i += 6) input_line(half + i, 1, patch + i);
      for (int i = 0; i < 36; i++) patch[i].store(to + i * plane + c);
    }
  }

  void transform_weights(int64_t first_out, int64_t outs, int64_t first_in, int64_t ins, float* to, int64_t plane) const {
    alignas(64) float taps[kIn * 9 * kLanes];
    for (int64_t o = 0; o < outs; o += kLanes) {
      weights.transpose(first_out + o, kLanes, first_in * 9, ins * 9, taps, kLanes);
      for (int64_t c = 0; c < ins; c++) {
        const Vec* g = reinterpret_cast<const Vec*>(taps) + c * 9;
        Vec half[18], line[6];
        for (int i = 0; i < 3; i++) weight_line(g[i], g[3 + i], g[6 + i], half + i, 3);
        for (int y = 0; y < 6; y++) {
          weight_line(half[3 * y], half[3 * y + 1], half[3 * y + 2], line, 1);
          for (int x = 0; x < 6; x++) line[x].store(to + (y * 6 + x) * plane + c * kOut + o);
        }
      }
    }
  }

  void transform_output(int64_t tile, int64_t first_out, int64_t outs, const float* from, int64_t plane) const {
    const int64_t n = tile / tiles_per_image(), top = tile % tiles_per_image() / across() * 4, left = tile % across() * 4;
    for (int64_t o = 0; o < outs; o += kLanes) {
      Vec sums[36], half[24];
      for (int i = 0; i < 36; i++) sums[i] = Vec::loadu(from + i * plane + o);
      for (int i = 0; i < 6; i++) output_line(sums + i, 6, half + i);
      const Vec offset = Vec::loadu(bias + first_out + o);
      for (int64_t y = 0; y < std::min<int64_t>(4, height - top); y++) {
        output_line(half + y * 6, 1, sums);
        float* row = result + ((n * height + top + y) * width + left) * out + first_out + o;
        for (int64_t x = 0; x < std::min<int64_t>(4, width - left); x++) (sums[x] + offset).store(row + x * out);
      }
    }
  }
};

// Channel counts are multiples of 16. `scratch` holds the transformed input of `group` tiles at a time: for each block
// of kIn channels, 36 planes of `group * kIn + kGap` floats.
const char* convolve(const Convolution& conv, float* scratch, int64_t batch, int64_t group) {
  const int64_t in = conv.in, out = conv.out;
  const int64_t tiles = batch * conv.tiles_per_image();
  const int64_t in_blocks = (in + kIn - 1) / kIn, out_blocks = (out + kOut - 1) / kOut;
  const int64_t input_plane = group * kIn + kGap, weight_plane = kIn * kOut + kGap;
  const int64_t sum_plane = std::min(kTiles, tiles) * kOut + kGap;
  std::atomic<bool> failed{false};
#pragma omp parallel
  {
    std::unique_ptr<Line[]> own(new Line[36 * (weight_plane + sum_plane) / kLanes]);
    float *weights = reinterpret_cast<float*>(own.get()), *sums = weights + 36 * weight_plane;
    for (int64_t start = 0; start < tiles; start += group) {
      const int64_t count = std::min(group, tiles - start), chunks = (count + kTiles - 1) / kTiles;
#pragma omp for collapse(2)
      for (int64_t t = 0; t < count; t++)
        for (int64_t b = 0; b < in_blocks; b++)
          conv.transform_input(start + t, b * kIn, scratch + b * 36 * input_plane + t * kIn, input_plane);
#pragma omp for schedule(dynamic)
      for (int64_t task = 0; task < chunks * out_blocks; task++) try {
        const int64_t first = task / out_blocks * kTiles, rows = std::min(kTiles, count - first);
        const int64_t first_out = task % out_blocks * kOut, outs = std::min(kOut, out - first_out);
        for (int64_t b = 0; b < in_blocks; b++) {
          const int64_t ins = std::min(kIn, in - b * kIn);
          conv.transform_weights(first_out, outs, b * kIn, ins, weights, weight_plane);
          for (int64_t i = 0; i < 36; i++)
            brgemm(rows, outs, ins, kIn, kOut, kOut, b > 0, scratch + (b * 36 + i) * input_plane + first * kIn,
                   weights + i * weight_plane, sums + i * sum_plane, false);
        }
        for (int64_t t = 0; t < rows; t++) conv.transform_output(start + first + t, first_out, outs, sums + t * kOut, sum_plane);
      } catch (...) {
        failed = true;
      }
    }
  }
  return failed ? "oneDNN could not run a convolution" : nullptr;
}

}  // namespace

#define DEFINE(name, T)                                                                                          \
  extern "C" const char* name(const float* image, const T* weight, const float* bias, float* scratch, float* result, \
                              int64_t batch, int64_t height, int64_t width, int64_t in, int64_t out, int64_t group) { \
    return convolve({image, Weights(weight, in * 9), bias, result, height, width, in, out}, scratch, batch, group);  \
  }
FOR_EACH_PRECISION(DEFINE, kiln_winograd)
