#include "kernels/experts/cpu_product.h"

#include <atomic>
#include <vector>

#include "kernels/common/parallel.h"
#include "kernels/experts/cpu_block.h"

namespace pmd {
namespace {

// Widens `height` rows of `width` columns into a block's array, transposed if asked.
template <typename T, bool kTransposes = false>
void CopyWindow(const Matrix& matrix, int64_t row, int64_t column, int height, int width,
                SumOf<T>* to) {
  constexpr int kDown = kTransposes ? 1 : kBlockStride, kAlong = kTransposes ? kBlockStride : 1;
  for (int i = 0; i < height; ++i, to += kDown) {
    if (const T* values = matrix.Row<T>(row + i)) {
      for (int j = 0; j < width; ++j) to[j * kAlong] = Widen(values[column + j]);
    } else {
      for (int j = 0; j < width; ++j) to[j * kAlong] = 0;
    }
  }
}

// With this many rows or fewer, packing the weights would take longer than the product.
constexpr int kFewRows = 16;

// A window of the weights: in place if that is wanted and they need no widening, or else packed.
template <typename T>
Window<const SumOf<T>> WeightsAt(const Matrix& matrix, int64_t row, int64_t column, int height,
                                 int width, bool in_place, SumOf<T>* packed) {
  if constexpr (std::is_same_v<T, SumOf<T>>) {
    if (in_place && height > 0) return {matrix.Row<T>(row) + column, matrix.width, true};
  }
  CopyWindow<T>(matrix, row, column, height, width, packed);
  return {packed};
}

// For Form::kRowsTransposed this computes the transposed tile. The weights then need no transposing
// copy, only the rows, of which an expert often has few.
template <typename T, Form kForm>
void MultiplyTile(const Product& product, const Tile& tile, SumOf<T>* memory) {
  using Sum = SumOf<T>;
  constexpr int kArray = kBlockStride * kBlockStride;
  constexpr bool kSwaps = kForm == Form::kRowsTransposed;
  Sum *const scalars = memory, *const vectors = memory + kArray, *const sums = memory + 2 * kArray;
  const int height = tile.height, width = tile.width;
  const bool is_whole = width % kWholeColumns == 0, in_place = is_whole && height <= kFewRows;
  T* const corner =
      static_cast<T*>(product.out) + tile.out_row * product.out_width + tile.out_column;
  Block<Sum> block{{scalars}, {vectors}, {sums}, kSwaps ? width : height, kSwaps ? height : width};
  block.by_columns = SumsRowsOfA(kForm);
  if constexpr (kForm == Form::kWeights && std::is_same_v<T, Sum>) {
    if (is_whole && height % kWholeRows == 0 && tile.depth <= kBlockSide)
      block.sums = {corner, product.out_width, true};
  }
  for (int64_t k = 0; k == 0 || k < tile.depth; k += kBlockSide) {
    const int depth = block.depth = Min<int64_t>(kBlockSide, tile.depth - k);
    block.adds = k > 0;
    if constexpr (kSwaps) {
      block.scalars = WeightsAt<T>(product.b, tile.b_row, k, width, depth, in_place, scalars);
      CopyWindow<T, true>(product.a, tile.a_row, k, height, depth, vectors);
    } else if constexpr (kForm == Form::kRows) {
      CopyWindow<T>(product.a, tile.a_row, k, height, depth, scalars);
      block.vectors =
          WeightsAt<T>(product.b, tile.b_row + k, tile.b_column, depth, width, in_place, vectors);
    } else {
      CopyWindow<T>(product.a, tile.a_row + k, tile.a_column, depth, height, scalars);
      CopyWindow<T>(product.b, tile.b_row + k, tile.b_column, depth, width, vectors);
    }
    MultiplyBlock(block);
  }
  if (block.sums.is_in_place) return;
  const T* const biases = static_cast<const T*>(product.bias);
  const T* const bias =
      biases ? biases + tile.expert * product.out_width + tile.out_column : biases;
  for (int i = 0; i < height; ++i) {
    T* const out = corner + i * product.out_width;
    for (int j = 0; j < width; ++j) {
      const Sum sum = kSwaps ? sums[j * kBlockStride + i] : sums[i * kBlockStride + j];
      out[j] = Narrow<T>(bias ? sum + Widen(bias[j]) : sum);
    }
  }
}

template <typename T, Form kForm>
void MultiplyTiles(const Product& product, const Schedule& schedule) {
  const Tiling tiling(product, kCpuTileRows, kBlockSide, product.out_width);
  if (tiling.MostTiles(kForm, schedule) == 0) return;
  const int count = tiling.Count(kForm, schedule);
  const int64_t matrix = product.a.width * product.out_width;
  const int64_t out_rows =
      kForm == Form::kWeights ? schedule.num_experts * product.a.width : schedule.num_rows;
  PrepareOutput(product.out, out_rows * product.out_width * sizeof(T));
  // As if 16 rows cost as much as reading a matrix once.
  const double bytes = 1.0 * matrix * sizeof(T) * (schedule.num_rows / 16 + schedule.num_experts);
  std::atomic<int> next{0};
  const int threads = Min(ThreadsFor(Min(bytes, 1e15)), count);
  // Tiles are taken in batches, or several threads would fault on one huge page and each zero it.
  const int batch = Max(count / Max(16 * threads, 1), 1);
  RunParts(threads, [&](int) {
    // Register tiles read past a block's edge. Those values reach no result.
    thread_local std::vector<SumOf<T>> memory(3 * kBlockStride * kBlockStride + 16);
    const auto aligned = RoundUp(reinterpret_cast<intptr_t>(memory.data()), 64);
    for (int first; (first = next.fetch_add(batch)) < count;) {
      for (int index = first; index < Min(first + batch, count); ++index) {
        MultiplyTile<T, kForm>(product, tiling.At<kForm>(product, schedule, index, count),
                               reinterpret_cast<SumOf<T>*>(aligned));
      }
    }
  });
}

}  // namespace

void MultiplyOnCpu(const Product& product, const Schedule& schedule) {
  VisitFloat(product.type, [&](auto value) {
    VisitForm(product.form,
              [&](auto form) { MultiplyTiles<decltype(value), form.value>(product, schedule); });
  });
}

}  // namespace pmd
