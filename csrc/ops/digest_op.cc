// pmd_routemap_digest
#include "ops/digest.h"
#include "ops/registration.h"

namespace pmd {
namespace {

template <bool kEager>
Tensors RoutemapDigest(const Tensor& expert_idx, const Tensor& priority, const Tensor& expert_rows,
                       int64_t num_experts, int64_t padding_alignment, int64_t capacity,
                       bool pad_to_capacity, int64_t max_rows) {
  const EagerDigest eager;
  return DigestInto(kEager ? &eager : nullptr, expert_idx, priority, expert_rows, num_experts,
                    padding_alignment, capacity, pad_to_capacity, max_rows);
}

Shapes DigestShapes(const Shape& expert_idx, const MaybeShape&, const MaybeShape&,
                    int64_t num_experts, int64_t padding_alignment, int64_t capacity,
                    bool pad_to_capacity, int64_t max_rows) {
  return {{Dim(expert_idx, 0), Dim(expert_idx, 1, 1)},
          {num_experts},
          {num_experts + 1},
          {FixedRows(num_experts, padding_alignment, capacity, pad_to_capacity, max_rows)},
          {1},
          {kDigestStatusFields}};
}

Dtypes DigestDtypes(DataType, const MaybeDtype&, const MaybeDtype&) {
  Dtypes dtypes(5, DataType::INT32);
  dtypes.push_back(DataType::INT64);
  return dtypes;
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_routemap_digest)
    .Inputs({"ExpertIdx", paddle::Optional("Priority"), paddle::Optional("ExpertRows")})
    .Outputs({"RowMap", "Counts", "Offsets", "ExpertIndices", "NumDropped", "Status"})
    .Attrs({"num_experts: int64_t", "padding_alignment: int64_t", "capacity: int64_t",
            "pad_to_capacity: bool", "max_rows: int64_t"})
    .SetKernelFn(PD_KERNEL(pmd::RoutemapDigest<false>),
                 pmd::AsDirectKernel(pmd::RoutemapDigest<true>))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::DigestShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::DigestDtypes));
