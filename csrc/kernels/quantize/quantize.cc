// Quantising and dequantising on the CPU, in plain loops over a block that vectorise.
#include "kernels/quantize/quantize.h"

#include <vector>

#include "kernels/common/rows.h"
#include "kernels/quantize/rounding.h"

namespace pmd {
namespace {

// Returns the block's scale.
template <typename T>
float QuantizeBlock(const T* from, int count, bool power_of_two, uint8_t* __restrict codes) {
  float values[kColumnsPerScale];
  int32_t peak = 0;  // signed, as SSE2 compares
  for (int i = 0; i < count; ++i) {
    values[i] = static_cast<float>(Widen(from[i]));
    peak = Max<int32_t>(peak, MagnitudeBits(values[i]));
  }
  const float scale = ScaleOf(peak, power_of_two);
  for (int i = 0; i < count; ++i) codes[i] = E4M3Bits(values[i] / scale);
  return scale;
}

template <typename T>
void QuantizeTokens(const QuantizeArgs& args, int64_t begin, int64_t end) {
  std::vector<uint8_t> codes(args.hidden);
  std::vector<float> scales(CeilDiv(args.hidden, kColumnsPerScale));
  for (int64_t token = begin; token < end; ++token) {
    const T* from = static_cast<const T*>(args.x.data) + token * args.hidden;
    for (int64_t at = 0; at < args.hidden; at += kColumnsPerScale) {
      const int count = Min<int64_t>(kColumnsPerScale, args.hidden - at);
      scales[at / kColumnsPerScale] =
          QuantizeBlock(from + at, count, args.power_of_two, &codes[at]);
    }
    const auto store = [&](int64_t, int row) {
      std::memcpy(args.rows.data + row * args.rows.stride, codes.data(), codes.size());
      std::memcpy(args.scales.data + row * args.scales.stride, scales.data(), 4 * scales.size());
      for (const Plane& side : args.sides) {
        if (side.bytes == 0) continue;
        std::memcpy(side.to + row * side.to_stride, side.from + token * side.from_stride,
                    side.bytes);
      }
    };
    if (args.map.rows) {
      ForEachRowOf(args.map, token, store);
    } else {
      store(token, token);
    }
  }
}

}  // namespace

void Quantize(const CpuContext&, const QuantizeArgs& args) {
  const RowMap& map = args.map;
  if (map.num_rows == 0) return;
  PrepareOutput(args.rows.data, map.num_rows * args.rows.stride);
  ZeroPadding(map, args.rows.data, args.hidden, args.rows.stride);
  ZeroPadding(map, args.scales.data, 4 * CeilDiv(args.hidden, kColumnsPerScale),
              args.scales.stride);
  for (const Plane& side : args.sides) ZeroPadding(map, side.to, side.bytes, side.to_stride);
  // Rounding a column takes about as long as moving 8 bytes.
  const int64_t work = BytesPerToken(map, args.hidden) + 8 * args.hidden;
  VisitFloat(args.x.type, [&](auto element) {
    ParallelFor(map.num_tokens, work, [&](int64_t begin, int64_t end) {
      QuantizeTokens<decltype(element)>(args, begin, end);
    });
  });
}

void Dequantize(const CpuContext&, const DequantizeArgs& args) {
  if (args.num_rows == 0) return;
  const int64_t hidden = args.hidden, row_bytes = hidden * args.out.ItemBytes();
  PrepareOutput(args.out.data, args.num_rows * row_bytes);
  VisitTypes(args, [&](auto code, auto element) {
    using To = decltype(element);
    float values[256];
    for (int bits = 0; bits < 256; ++bits) {
      code.bits = bits;
      values[bits] = Widen(code);
    }
    ForEachIndex(args.num_rows, hidden + row_bytes, [&](int64_t row) {
      const uint8_t* from = static_cast<const uint8_t*>(args.rows.data) + row * hidden;
      To* to = static_cast<To*>(args.out.data) + row * hidden;
      for (int64_t first = 0; first < hidden; first += kColumnsPerScale) {
        const SumOf<To> scale = args.scales.At(row, first);
        const int count = Min<int64_t>(kColumnsPerScale, hidden - first);
        float block[kColumnsPerScale];  // apart, since the look-up does not vectorise
        for (int i = 0; i < count; ++i) block[i] = values[from[first + i]];
        for (int i = 0; i < count; ++i) to[first + i] = Narrow<To>(block[i] * scale);
      }
    });
  });
}

}  // namespace pmd
