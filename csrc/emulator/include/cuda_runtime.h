// The part of CUDA's language and runtime that csrc/cuda uses, for a host compiler.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "emulator/emulator.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using megafp4::emulator::blockDim;
using megafp4::emulator::blockIdx;
using megafp4::emulator::dim3;
using megafp4::emulator::gridDim;
using megafp4::emulator::threadIdx;

inline void __syncthreads(int line = __builtin_LINE()) { megafp4::emulator::sync_block(line); }
inline void __syncwarp() { megafp4::emulator::sync_warp(); }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }

// Threads never run at once here.
inline void atomicMax(uint32_t* target, uint32_t value) { *target = value > *target ? value : *target; }
inline void atomicMax(unsigned long long* target, unsigned long long value) {
  *target = value > *target ? value : *target;
}
inline uint32_t atomicInc(uint32_t* target, uint32_t last) {
  return std::exchange(*target, *target < last ? *target + 1 : 0);
}
inline uint32_t atomicExch(uint32_t* target, uint32_t value) { return std::exchange(*target, value); }
inline void __threadfence() {}
inline void atomicAdd(double* target, double value) { *target += value; }

template <class T>
T __shfl_sync(unsigned lanes, T value, int source) {
  megafp4::emulator::require(lanes == 0xffffffffu, "only whole-warp shuffles are emulated");
  T* values = static_cast<T*>(megafp4::emulator::warp_mailbox());
  values[threadIdx.x % 32] = value;
  __syncwarp();
  return values[source];
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

inline uint32_t __reduce_max_sync(unsigned lanes, uint32_t value) {
  for (int distance = 1; distance < 32; distance *= 2) value = std::max(value, __shfl_xor_sync(lanes, value, distance));
  return value;
}

template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane < distance ? lane : lane - distance);
}

// An error is its own message.
using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : "invalid device ordinal"; }

inline cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t) {
  memset(target, value, bytes);
  return cudaSuccess;
}

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args), Args args) {
  return megafp4::emulator::run(config->gridDim.x, config->blockDim.x, [&] { kernel(args); });
}
