#include "kernels/expert_choice/expert_choice.h"

namespace pmd {

PMD_DEFINE_MODULE(expert_choice, ExpertChoiceModule, PMD_MODULE_KERNEL(ExpertChoice),
                  PMD_MODULE_KERNEL(ExpertChoiceGrad));

}  // namespace pmd
