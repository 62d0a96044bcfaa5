// Computing part of the matrix that a Producer stands for.
#pragma once

#include "core/lanes.h"

namespace megafp4::MEGAFP4_ISA {

// Writes the columns from `first` to `end` of one row to `out`. `first` is a multiple of kDotCols.
void produce_row(const Producer& producer, DType dtype, int64_t row, int64_t first, int64_t end, uint8_t* out);

}  // namespace megafp4::MEGAFP4_ISA
