// The dtype of e4m3 rows.
#pragma once

#include "paddle/internals.h"

namespace pmd {

// Paddle 2.6 has no such enumerator, so there the rows are uint8.
template <typename Enum, typename = void>
constexpr Enum kE4M3Of = Enum::UINT8;
template <typename Enum>
constexpr Enum kE4M3Of<Enum, std::void_t<decltype(Enum::FLOAT8_E4M3FN)>> = Enum::FLOAT8_E4M3FN;

constexpr DataType kE4M3Dtype = kE4M3Of<DataType>;

}  // namespace pmd
