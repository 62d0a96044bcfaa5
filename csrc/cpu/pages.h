// Asking Linux for huge pages under a large result. Its memory is usually new, and small pages would each cost a fault.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace megafp4 {

// Only advice: it changes no byte, and covers only whole huge pages inside the buffer.
static inline void prefer_huge_pages([[maybe_unused]] const void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer), first = (start + kPage - 1) / kPage * kPage;
  const uintptr_t end = (start + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace megafp4
