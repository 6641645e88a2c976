#include "backends/cublaslt/backend.h"

namespace fusemm::cublaslt {

plan::Offer offer(const plan::Request&) { return plan::Offer::refuse("this back end takes no step yet"); }

}  // namespace fusemm::cublaslt
