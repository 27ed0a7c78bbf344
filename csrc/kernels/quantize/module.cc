#include "kernels/quantize/quantize.h"

namespace pmd {

PMD_DEFINE_MODULE(quantize, QuantizeModule, PMD_MODULE_KERNEL(Quantize),
                  PMD_MODULE_KERNEL(Dequantize));

}  // namespace pmd
