// Instantiates the kernels that are written once. Define `Backend` as the context first.
#pragma once

#include "kernels/digest/priority_impl.h"
#include "kernels/exchange/exchange_impl.h"
#include "kernels/slots/slots_impl.h"

namespace pmd {

template void AddSlotsToRows(const Backend&, const RowMap&, Floats, Floats);
template void ApplyPriority(const Backend&, const DigestArgs&, Floats);
template void ConvertFloats(const Backend&, Floats, Floats, int64_t);
template void DensifyRowMap(const Backend&, const RowMap&, int, int32_t*);
template void FinishHeader(const Backend&, const HeaderArgs&);
template void InvertRowMap(const Backend&, const RowMap&, int32_t*);
template void KeepFirstSlots(const Backend&, Integers, int64_t, int, int64_t*);
template void RowsToSlots(const Backend&, const RowMap&, const void*, Words);
template void RunsOfHomes(const Backend&, const RunsArgs&);
template void SlotsToRows(const Backend&, const RowMap&, const void*, Words);
template void SparsifyRowMap(const Backend&, const SparsifyArgs&);
template void TokenRanks(const Backend&, const TokenRanksArgs&);
template void UnpackSlots(const Backend&, const UnpackArgs&);

}  // namespace pmd
