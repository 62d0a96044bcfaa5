#pragma once

#include <cstdint>

namespace megafp4 {

// Runs task(0) to task(count - 1) on PyTorch's OpenMP pool. Tasks may differ in size and must not throw.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1 && count > 1)
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace megafp4
