// Launches the kernel that the argument names, then a sound one, and prints what the emulator says of each.
#include <cstdio>
#include <map>

#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace {

using namespace megafp4;

struct Storage {
  uint4 vectors[64];
};

const uint4 source[2] = {{1, 2, 3, 4}, {5, 6, 7, 8}};

char* own_vector() { return reinterpret_cast<char*>(cuda::shared_memory<Storage>().vectors + threadIdx.x); }

void copy(int shared_offset, int global_offset) {
  ptx::copy_async<16>(own_vector() + shared_offset, reinterpret_cast<const char*>(source) + global_offset, 16);
}

void require_copied() { emulator::require(memcmp(own_vector(), source, 16) == 0, "stale data"); }

void load_matrices(const void* row) {
  uint32_t words[4];
  ptx::load_matrices<false>(words, row);
}

void sound(int) {
  copy(0, 0);
  ptx::wait_for_copies();
  __syncthreads();
  require_copied();
}

void skipped_barrier(int) {
  if (threadIdx.x < 32) __syncthreads();
}

void different_barriers(int) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

void divergent_shuffle(int) {
  if (threadIdx.x % 2) __shfl_sync(cuda::kAllLanes, 0, 1);
}

void read_before_wait(int) {
  copy(0, 0);
  require_copied();
  ptx::wait_for_copies();
}

void read_of_a_pending_batch(int) {
  copy(0, 0);
  ptx::commit_copies();
  ptx::wait_for_older_copies<1>();
  require_copied();
}

void read_without_commit(int) {
  copy(0, 0);
  ptx::wait_for_older_copies<0>();
  require_copied();
}

void launch(void (*kernel)(int)) {
  try {
    cuda::launch("kernel", kernel, 2, 64, cuda::Target{0, nullptr}, 0);
    puts("ok");
  } catch (const std::runtime_error& error) {
    puts(error.what());
  }
}

}  // namespace

int main(int, char** argv) {
  const std::map<std::string, void (*)(int)> kernels = {
      {"skipped_barrier", skipped_barrier},
      {"different_barriers", different_barriers},
      {"divergent_shuffle", divergent_shuffle},
      {"read_before_wait", read_before_wait},
      {"read_of_a_pending_batch", read_of_a_pending_batch},
      {"read_without_commit", read_without_commit},
      {"misaligned_target", [](int) { copy(4, 0); }},
      {"misaligned_source", [](int) { copy(0, 8); }},
      {"copy_past_the_end", [](int) { copy(sizeof(Storage), 0); }},
      {"no_wait", [](int) { copy(0, 0); }},
      {"misaligned_matrix", [](int) { load_matrices(own_vector() + 8); }},
      {"matrix_in_global_memory", [](int) { load_matrices(source); }},
      {"fp4_on_hopper", [](int) { ptx::to_e2m1x8({}); }},
  };
  for (const bool reversed : {false, true}) {
    emulator::settings() = {90, reversed};
    launch(kernels.at(argv[1]));
    launch(sound);
  }
}
