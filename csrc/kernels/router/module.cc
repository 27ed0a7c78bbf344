#include "kernels/router/router.h"

namespace pmd {

PMD_DEFINE_MODULE(router, RouterModule, PMD_MODULE_KERNEL(router::Logits),
                  PMD_MODULE_KERNEL(router::LogitsGrad), PMD_MODULE_KERNEL(router::TopK),
                  PMD_MODULE_KERNEL(router::BalancingLoss), PMD_MODULE_KERNEL(router::TopKGrad));

}  // namespace pmd
