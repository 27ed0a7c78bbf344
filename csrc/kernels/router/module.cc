#include "kernels/router/balancing.h"

namespace pmd {

PMD_DEFINE_MODULE(router, RouterModule, PMD_MODULE_KERNEL(router::Logits),
                  PMD_MODULE_KERNEL(router::LogitsGrad), PMD_MODULE_KERNEL(router::TopK),
                  PMD_MODULE_KERNEL(router::BalancingLoss), PMD_MODULE_KERNEL(router::TopKGrad),
                  PMD_MODULE_KERNEL(router::ClearPadding), PMD_MODULE_KERNEL(router::CountSlots),
                  PMD_MODULE_KERNEL(router::LimitSlots), PMD_MODULE_KERNEL(router::Losses),
                  PMD_MODULE_KERNEL(router::LossesGrad), PMD_MODULE_KERNEL(router::FillScaled));

}  // namespace pmd
