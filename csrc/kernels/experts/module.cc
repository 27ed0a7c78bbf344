#include "kernels/experts/experts.h"

namespace pmd {

PMD_DEFINE_MODULE(experts, ExpertsModule, PMD_MODULE_KERNEL(GroupedMatmul),
                  PMD_MODULE_KERNEL(GroupedMatmulGrad), PMD_MODULE_KERNEL(Mlp),
                  PMD_MODULE_KERNEL(MlpGrad), PMD_MODULE_KERNEL(QuantizeWeights));

}  // namespace pmd
