// Checked launches, and the few helpers that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/groups.h"
#include "cuda/kernels.h"

namespace megafp4::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
}

// Python has made the device PyTorch's current one. This runtime is linked statically, so it is told too.
inline cudaStream_t stream_of(const Target& target) {
  check(cudaSetDevice(target.device), "selecting the device");
  return static_cast<cudaStream_t>(target.stream);
}

template <class Args>
void launch(const char* name, void (*kernel)(Args), int64_t blocks, int threads, const Target& target, Args args) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument(std::string(name) + ": the tensor is too large for one launch");
#ifdef MEGAFP4_EMULATED
  emulator::last_launch = name;
#endif
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream_of(target);
  check(cudaLaunchKernelEx(&config, kernel, args), name);
}

template <class Word>
MEGAFP4_INLINE Word& word_at(void* address) {
  return *static_cast<Word*>(address);
}

template <class Word>
MEGAFP4_INLINE const Word& word_at(const void* address) {
  return *static_cast<const Word*>(address);
}

MEGAFP4_HOST_DEVICE bool aligned(const void* address, int64_t stride, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) | static_cast<uintptr_t>(stride)) % bytes == 0;
}

// A kernel's shared memory. The emulator hands out a poisoned heap block, so that stale reads and overruns show.
template <class Storage>
MEGAFP4_INLINE Storage& shared_memory() {
#ifdef MEGAFP4_EMULATED
  return *static_cast<Storage*>(emulator::shared_memory(sizeof(Storage)));
#else
  __shared__ Storage storage;
  return storage;
#endif
}

}  // namespace megafp4::cuda
