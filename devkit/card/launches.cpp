// Loading and launching kernels. A Triton kernel is known by the source that kernels.py appends to its cubin.
#include <elf.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

#include "card.h"
#include "python.h"

Python python;

API void card_connect(const Python* functions) { python = *functions; }

// Whether Python is told of Triton's launches although nothing is computed.
static bool watched;
API void card_watch(bool value) { watched = value; }

// A kernel runs only on the card that has loaded it.
struct Module {
  std::string source;
  int card;
};

API int cuModuleLoadData(Module** module, const char* image) {
  auto* header = (const Elf64_Ehdr*)image;
  if (memcmp(image, ELFMAG, SELFMAG)) return INVALID;
  card_count("loads", 1);
  // A cubin ends with one of its two tables.
  size_t sections = header->e_shoff + header->e_shnum * header->e_shentsize;
  size_t segments = header->e_phoff + header->e_phnum * header->e_phentsize;
  *module = new Module{image + std::max(sections, segments), current_card()};
  return open_context();
}

API int cuModuleLoad(Module** module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::stringstream image;
  return image << file.rdbuf() ? cuModuleLoadData(module, image.str().c_str()) : NO_FILE;
}

API int cuModuleUnload(Module* module) { return delete module, OK; }
API int cuModuleGetFunction(Module** function, Module* module) { return *function = module, OK; }

static int count(const char* kind, Handle stream) {
  return card_count(capture_of(stream) ? "captured" : kind, 1), card_capture_status(stream);
}

API int cuLaunchKernel(Module* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                       unsigned, Handle stream, void** parameters) {
  const unsigned grid[] = {x, y, z};
  if (function->card != current_card() || card_of(resolved(stream)) != current_card()) return OTHER_CARD;
  if (int status = count("triton", stream)) return status;
  note_kernel(stream);
  if (!computes() && !watched) return OK;
  return python.launch(function->source.c_str(), grid, threads, parameters, stream) ? FAULT : OK;
}

struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  Handle stream;
};

API int cuLaunchKernelEx(const LaunchConfig* how, Module* function, void** parameters) {
  auto [x, y, z] = how->grid;
  return cuLaunchKernel(function, x, y, z, how->block[0], 1, 1, how->shared, how->stream, parameters);
}

// With arithmetic on, operators.py replaces torch's kernels. One that it has missed must not pass for done.
static int native(Handle stream) { return noted(computes() ? UNSUPPORTED : count("native", stream)); }

struct Dimensions {
  unsigned x, y, z;
};

API int cudaLaunchKernel(Handle, Dimensions, Dimensions, void**, size_t, Handle stream) { return native(stream); }
API int __cudaLaunchKernel(Handle, Dimensions, Dimensions, void**, size_t, Handle stream) { return native(stream); }

#define LAUNCHES(name) \
  API int name() { return native(nullptr); }
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)

API int cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, char* result,
                                       int* found) {
  const size_t result_size = 96;
  return memset(result, 0, result_size), *found = 1, OK;
}
