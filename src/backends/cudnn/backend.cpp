#include "backends/cudnn/backend.h"

namespace fusemm::cudnn {

plan::Offer offer(const plan::Request&) { return plan::Offer::refuse("this back end takes no step yet"); }

}  // namespace fusemm::cudnn
