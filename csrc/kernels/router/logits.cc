// The logits and their gradients on the CPU: a blocked product on packed operands.
//
// Each result is summed in one order and with no fused multiply-add, so its bits do not depend on
// the vector width, the number of threads, or the other rows.
#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/common/parallel.h"
#include "kernels/router/product.h"

namespace pmd::router {
namespace {

constexpr int kTileRows = 6;  // with two vectors each, they fill 12 of AVX2's 16 registers
constexpr int kBlockRows = 8 * kTileRows;
constexpr int kBlockDepth = 256;
constexpr int kProductsPerByte = 8;  // multiply-adds that take as long as moving one byte

// Adds a [depth, kTileRows] times b [depth, two vectors] to the tile at `out`.
template <typename Sum, int kBytes>
__attribute__((always_inline)) inline void AddTile(const Sum* a, const Sum* b, int depth, Sum* out,
                                                   int64_t stride) {
  typedef Sum Vector __attribute__((vector_size(kBytes), aligned(sizeof(Sum)), may_alias));
  Vector sums[kTileRows][2] = {};
  const Vector* columns = reinterpret_cast<const Vector*>(b);
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      sums[row][0] += a[k * kTileRows + row] * columns[2 * k];
      sums[row][1] += a[k * kTileRows + row] * columns[2 * k + 1];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    Vector* target = reinterpret_cast<Vector*>(out + row * stride);
    target[0] += sums[row][0];
    target[1] += sums[row][1];
  }
}

template <typename Sum>
void AddTile16(const Sum* a, const Sum* b, int depth, Sum* out, int64_t stride) {
  AddTile<Sum, 16>(a, b, depth, out, stride);
}

#ifdef __x86_64__
template <typename Sum>
__attribute__((target("avx2"))) void AddTile32(const Sum* a, const Sum* b, int depth, Sum* out,
                                               int64_t stride) {
  AddTile<Sum, 32>(a, b, depth, out, stride);
}

template <typename Sum>
__attribute__((target("avx512f"))) void AddTile64(const Sum* a, const Sum* b, int depth, Sum* out,
                                                  int64_t stride) {
  AddTile<Sum, 64>(a, b, depth, out, stride);
}
#endif

template <typename Sum>
struct TileKernel {
  void (*add)(const Sum*, const Sum*, int, Sum*, int64_t);
  int columns;
};

// The widest that this CPU has and that the product can fill.
template <typename Sum>
TileKernel<Sum> KernelFor([[maybe_unused]] int64_t columns) {
  constexpr int kNarrowest = 32 / sizeof(Sum);
#ifdef __x86_64__
  if (columns > 2 * kNarrowest && __builtin_cpu_supports("avx512f")) {
    return {AddTile64<Sum>, 4 * kNarrowest};
  }
  if (columns > kNarrowest && __builtin_cpu_supports("avx2")) {
    return {AddTile32<Sum>, 2 * kNarrowest};
  }
#endif
  return {AddTile16<Sum>, kNarrowest};
}

// Copies `count` outer indices from `first` on into `panel` [depth, width], with zeros beside them.
template <typename Sum>
void Pack(const Operand& from, int64_t first, int count, int width, int64_t first_k, int64_t depth,
          Sum* panel) {
  if (count < width || !from.values) std::fill_n(panel, depth * width, Sum(from.values ? 0 : 1));
  if (!from.values) return;
  VisitFloat(from.values.type, [&](auto item) {
    const int64_t outer = from.outer_stride, inner = from.inner_stride;
    const auto* values = static_cast<const decltype(item)*>(from.values.data);
    values += first * outer + first_k * inner;
    if (inner == 1) {
      for (int i = 0; i < count; ++i) {
        for (int64_t k = 0; k < depth; ++k) panel[k * width + i] = Widen(values[i * outer + k]);
      }
    } else {  // then the outer stride is 1
      for (int64_t k = 0; k < depth; ++k) {
        for (int i = 0; i < count; ++i) panel[k * width + i] = Widen(values[k * inner + i]);
      }
    }
  });
}

template <typename Sum>
void StoreRow(const Product& product, int64_t row, Sum* sums) {
  if (product.bias) {
    for (int64_t n = 0; n < product.columns; ++n) sums[n] += product.bias.Load<Sum>(n);
  }
  VisitFloat(product.out.type, [&](auto item) {
    using Item = decltype(item);
    Item* out = static_cast<Item*>(product.out.data) + row * product.columns;
    for (int64_t n = 0; n < product.columns; ++n) out[n] = Narrow<Item>(sums[n]);
  });
}

template <typename Sum>
void MultiplyIn(const Product& product) {
  const TileKernel<Sum> kernel = KernelFor<Sum>(product.columns);
  const int width = kernel.columns;
  const int64_t depth = product.depth, padded = RoundUp(product.columns, width);
  const std::unique_ptr<Sum[]> b(new Sum[padded * depth]);
  ForEachIndex(padded / width, depth * width * sizeof(Sum), [&](int64_t panel) {
    const int64_t n = panel * width;
    Pack(product.b, n, Min<int64_t>(product.columns - n, width), width, 0, depth,
         b.get() + n * depth);
  });

  const int64_t cost = kBlockRows * (padded * depth / kProductsPerByte + padded + 4 * depth);
  ParallelFor(CeilDiv(product.rows, kBlockRows), cost, [&](int64_t begin, int64_t end) {
    std::vector<Sum> a(kBlockRows * kBlockDepth), sums(kBlockRows * padded);
    for (int64_t first = begin * kBlockRows; first < end * kBlockRows; first += kBlockRows) {
      const int rows = Min<int64_t>(product.rows - first, kBlockRows);
      std::fill_n(sums.begin(), RoundUp(rows, kTileRows) * padded, Sum{0});
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        const int steps = Min<int64_t>(depth - k, kBlockDepth);
        for (int m = 0; m < rows; m += kTileRows) {
          Pack(product.a, first + m, Min(rows - m, kTileRows), kTileRows, k, steps, &a[m * steps]);
        }
        for (int64_t n = 0; n < padded; n += width) {
          for (int m = 0; m < rows; m += kTileRows) {
            kernel.add(&a[m * steps], &b[n * depth + k * width], steps, &sums[m * padded + n],
                       padded);
          }
        }
      }
      for (int m = 0; m < rows; ++m) StoreRow(product, first + m, &sums[m * padded]);
    }
  });
}

void Multiply(const Product& product) {
  if (product.rows == 0) return;
  PrepareOutput(product.out.data, product.rows * product.columns * product.out.ItemBytes());
  VisitSum(product.b.values.type, [&](auto sum) { MultiplyIn<decltype(sum)>(product); });
}

}  // namespace

void Logits(const CpuContext&, const LogitsArgs& args) { Multiply(LogitsProduct(args)); }

void LogitsGrad(const CpuContext&, const LogitsGradArgs& args) {
  Multiply(XGradProduct(args));
  Multiply(WeightGradProduct(args));
  if (args.bias_grad) Multiply(BiasGradProduct(args));
}

}  // namespace pmd::router
