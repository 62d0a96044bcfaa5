// Runs a CUDA kernel on the CPU, one thread block at a time, with a fiber for each of its threads.
//
// It is hostile on purpose. A warp runs as far as it can before the next starts, shared memory begins poisoned, and an
// asynchronous copy poisons its target at once and delivers only when waited for. So a missing barrier or wait gives
// wrong results in one of the two thread orders. Callers hold Python's GIL, so one kernel runs at a time.
#pragma once

#include <cstddef>
#include <functional>

namespace megafp4::emulator {

struct Settings {
  int sm = 90;
  bool reversed = false;  // Run blocks, warps and lanes from last to first.
};

inline Settings& settings() {
  static Settings current;
  return current;
}

// Grids and blocks have one dimension here.
struct dim3 {
  unsigned x;

  dim3(unsigned size = 1) : x(size) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// So that a test can tell which kernel a call chose.
inline const char* last_launch = "";

// Returns what went wrong, or null.
const char* run(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// The rest is for running kernels. `fail` ends the launch.
void fail(const char* message);

inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

void sync_block(int source_line);
void sync_warp();

// Where a warp's lanes leave data for each other before the next sync_warp. It stays valid until the one after.
constexpr size_t kMailboxBytes = 8192;
void* warp_mailbox();

void* shared_memory(size_t bytes);
bool is_shared(const void* address, size_t bytes);
void start_copy(void* shared, const void* global, int size, int bytes);
void commit_copies();
void finish_older_copies(int pending_batches);
void finish_copies();

}  // namespace megafp4::emulator
