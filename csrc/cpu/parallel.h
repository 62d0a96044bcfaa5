#pragma once

#include <cstdint>

namespace megafp4 {

// Runs task(0) to task(count - 1) on PyTorch's OpenMP pool. Tasks may differ in size and must not throw.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  const auto run = [&](int64_t index) __attribute__((noinline)) { task(index); };
  // Even a team of one thread costs as much as a small kernel.
  if (threads == 1 || count == 1) {
    for (int64_t index = 0; index < count; ++index) run(index);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < count; ++index) run(index);
}

}  // namespace megafp4
