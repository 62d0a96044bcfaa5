#include <cstring>

#include "core/groups.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace megafp4::cpu {

void pad_rows(const PadArgs& args, int threads) {
  constexpr int64_t kTaskRows = 256;
  const int64_t padded_rows = args.groups.padded_rows, bytes = args.row_bytes;
  if (bytes == 0) return;
  parallel_for(ceil_div(padded_rows, kTaskRows), threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < smaller((task + 1) * kTaskRows, padded_rows); ++row) {
      const RowSpan span = locate(args.groups, row);
      if (span.rows_left == 0) {
        if (args.to_padded) memset(args.out + row * bytes, 0, bytes);
      } else if (args.to_padded) {
        memcpy(args.out + row * bytes, args.source + span.source_row * bytes, bytes);
      } else {
        memcpy(args.out + span.source_row * bytes, args.source + row * bytes, bytes);
      }
    }
  });
}

}  // namespace megafp4::cpu
