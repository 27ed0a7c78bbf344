// A ragged product on the CPU's threads.
#pragma once

#include "kernels/experts/product.h"

namespace pmd {

constexpr int kCpuTileRows = 192;

void MultiplyOnCpu(const Product& product, const Schedule& schedule);

}  // namespace pmd
