// One ragged matrix product, and its division into tiles. Every backend works from these.
#pragma once

#include "kernels/experts/experts.h"

namespace pmd {

// A row-major matrix. With `picks`, its row r is row picks[r] of the data.
struct Matrix {
  const void* data = nullptr;
  int64_t height = 0, width = 0;  // of the data
  const int32_t* picks = nullptr;

  // The data's row, or -1 if the pick is out of range. Such a row counts as zeros.
  PMD_HOST_DEVICE int64_t Find(int64_t row) const {
    if (!picks) return row;
    const int32_t pick = picks[row];
    return InRange(pick, height) ? pick : -1;
  }
  template <typename T>
  PMD_HOST_DEVICE const T* Row(int64_t row) const {
    const int64_t found = Find(row);
    return found < 0 ? nullptr : static_cast<const T*>(data) + found * width;
  }
};

enum class Form {
  kRows,            // out[rows of e] = a[rows of e] @ b[e] + bias[e], with b [E * C, O]
  kRowsTransposed,  // out[rows of e] = a[rows of e] @ b[e].T, with b [E * O, C]
  kWeights,         // out[e] = a[rows of e].T @ b[rows of e], with out [E * C, O]
};

// Whether the summed axis runs down an operand's rows, and not along them.
PMD_HOST_DEVICE constexpr bool SumsRowsOfA(Form form) { return form == Form::kWeights; }
PMD_HOST_DEVICE constexpr bool SumsRowsOfB(Form form) { return form != Form::kRowsTransposed; }

template <typename Body>
void VisitForm(Form form, Body&& body) {
  if (form == Form::kRows) return body(std::integral_constant<Form, Form::kRows>{});
  if (form == Form::kWeights) return body(std::integral_constant<Form, Form::kWeights>{});
  body(std::integral_constant<Form, Form::kRowsTransposed>{});
}

struct Product {
  Form form;
  FloatType type;
  Matrix a, b;
  void* out = nullptr;
  int64_t out_width = 0;
  const void* bias = nullptr;
  // How many products come straight before this one, and write nothing that it reads. It may start
  // while they end. Below kMostAtOnce.
  int overlaps = 0;
};
constexpr int kMostAtOnce = 3;

// What follows a product of the forward pass: the activation of its result.
struct ActivationStep {
  Activation kind;
  int64_t inner = 0;
  void* out = nullptr;  // [num_rows, inner]
};

// What follows the first product of the backward pass, whose result is the gradient of the
// activation before the row's weight is applied. Weights and dots are of the type of sums.
struct GradientStep {
  Activation kind;
  int64_t inner = 0;
  const void* pre_activation = nullptr;
  const void* row_weights = nullptr;  // optional
  void* pre_activation_grad = nullptr;
  void* weighted = nullptr;  // optional: the activation times the row's weight
  void* dots = nullptr;      // optional: [parts, num_rows], which add up to the weight's gradient
};

// Up to `tile_rows` rows of one expert. An expert's runs are mates in twos, and one may be left
// over.
struct alignas(16) RowRun {
  int32_t expert, first, count;
  int32_t mate;  // the mate's count, negated if it comes first; 0 if there is none
};

// How the rows are cut into runs. All pointers are to scratch memory.
struct Schedule {
  int num_experts = 0;
  int64_t num_rows = 0;
  int tile_rows = 0;
  const int32_t* given_offsets = nullptr;
  int32_t* offsets = nullptr;  // [num_experts + 1], never falling and within the rows
  RowRun* runs = nullptr;      // [max_runs()]
  int32_t* num_runs = nullptr;
  // For Form::kWeights: the experts from most rows to fewest, which evens out the blocks' work.
  int32_t* by_size = nullptr;
  // [kMostAtOnce]: each counts the turns that a product's blocks have claimed, and ends at 0.
  uint32_t* tickets = nullptr;

  PMD_HOST_DEVICE int64_t max_runs() const {
    return num_rows / tile_rows + Min<int64_t>(num_experts, num_rows);
  }
  // Run i of the expert whose rows go from `begin` to `end`.
  PMD_HOST_DEVICE RowRun RunOf(int expert, int begin, int end, int i) const {
    const int first = begin + i * tile_rows, count = Min(tile_rows, end - first);
    return {expert, first, count, i % 2 ? -tile_rows : Min(tile_rows, end - first - count)};
  }
  PMD_HOST_DEVICE bool HasExpert(int64_t row) const {
    return offsets[0] <= row && row < offsets[num_experts];
  }
};

// One block of a product's result, and where its operands start.
struct Tile {
  int expert;
  int height, width, depth;  // the last is the length of the sum
  int a_row, a_column, b_column, out_column;
  int64_t b_row, out_row;
};

// A tile in short: the expert's rows that it takes, and its number among the tiles that take those.
struct TilePlace {
  int32_t expert, first, count;
  uint32_t number;
};

// Numbers a product's tiles so that those which run at the same time share operands in the cache.
// The numbers go down a band of tiles, then across it, then on to the next band. Where the result
// is narrow, many bands run at once, and short ones are less often cut by the end of a round.
//
// On Hopper, tiles 2n and 2n + 1 run in step. So where experts have few rows, those are two mates
// in one column, which share their weights, or else one run in two columns, which take equally
// long. An odd last column is taken run by run. So are experts of many rows, where pairs of short
// runs would save little and put the blocks out of step.
struct Tiling {
  int tile_rows, tile_columns;
  int rows_across, columns_across;  // in tiles; the first only for Form::kWeights
  int64_t columns;
  unsigned band;

  // `columns` of the result are covered. A gated product covers half of its own, two at a time.
  Tiling(const Product& product, int tile_rows, int tile_columns, int64_t columns)
      : tile_rows(tile_rows),
        tile_columns(tile_columns),
        rows_across(CeilDiv(product.a.width, tile_rows)),
        columns_across(CeilDiv(columns, tile_columns)),
        columns(columns),
        band(columns_across <= 16 ? 4 : 16) {}

  // What the host knows. For a product over rows, `Count` may be lower.
  int64_t MostTiles(Form form, const Schedule& schedule) const {
    const int64_t down =
        form == Form::kWeights ? int64_t{schedule.num_experts} * rows_across : schedule.max_runs();
    if (down * columns_across > INT32_MAX / 2) throw std::runtime_error("a product is too large");
    return down * columns_across;
  }

  PMD_HOST_DEVICE int Count(Form form, const Schedule& schedule) const {
    return columns_across *
           (form == Form::kWeights ? schedule.num_experts * rows_across : *schedule.num_runs);
  }

  template <Form kForm>
  PMD_HOST_DEVICE TilePlace Locate(const Schedule& schedule, unsigned index, unsigned count) const {
    const unsigned down = kForm == Form::kWeights ? rows_across : count / columns_across;
    const unsigned matrix = kForm == Form::kWeights ? index / (down * columns_across) : 0;
    index -= matrix * down * columns_across;
    const unsigned band_top = index / (band * columns_across) * band;
    const unsigned band_height = Min<unsigned>(band, down - band_top);
    index -= band_top * columns_across;
    const bool has_few_rows = schedule.num_rows <= int64_t{1024} * schedule.num_experts;
    const bool is_paired =
        kForm != Form::kWeights && has_few_rows && index < band_height * (columns_across & ~1);
    const unsigned member = index % 2, cell = index >> is_paired;
    const unsigned i = band_top + cell % band_height, j = cell / band_height << is_paired;
    if constexpr (kForm == Form::kWeights) {
      const int expert = schedule.by_size[matrix], first = schedule.offsets[expert];
      return {expert, first, schedule.offsets[expert + 1] - first, i * columns_across + j};
    } else {
      // The first of two mates stands for both in column j, and the second for both in the next.
      const auto [expert, first, count, mate] = schedule.runs[i];
      if (!is_paired) return {expert, first, count, j};
      if (mate == 0 || member == (mate < 0)) return {expert, first, count, j + member};
      if (mate > 0) return {expert, first + count, mate, j};
      return {expert, first + mate, -mate, j + 1};
    }
  }

  template <Form kForm>
  PMD_HOST_DEVICE Tile At(const Product& product, const TilePlace& place) const {
    const unsigned i = kForm == Form::kWeights ? place.number / columns_across : 0;
    Tile tile{};
    tile.expert = place.expert;
    tile.a_row = place.first;
    tile.out_column = (place.number - i * columns_across) * tile_columns;
    tile.width = Min<int64_t>(tile_columns, columns - tile.out_column);
    tile.b_column = SumsRowsOfB(kForm) ? tile.out_column : 0;
    if constexpr (kForm == Form::kWeights) {
      tile.b_row = place.first;
      tile.depth = place.count;
      tile.a_column = i * tile_rows;
      tile.height = Min<int64_t>(tile_rows, product.a.width - tile.a_column);
      tile.out_row = tile.expert * product.a.width + tile.a_column;
    } else {
      tile.out_row = place.first;
      tile.height = place.count;
      tile.depth = product.a.width;
      tile.b_row = kForm == Form::kRows ? tile.expert * product.a.width
                                        : tile.expert * product.out_width + tile.out_column;
    }
    return tile;
  }

  template <Form kForm>
  PMD_HOST_DEVICE Tile At(const Product& product, const Schedule& schedule, unsigned index,
                          unsigned count) const {
    return At<kForm>(product, Locate<kForm>(schedule, index, count));
  }
};

}  // namespace pmd
