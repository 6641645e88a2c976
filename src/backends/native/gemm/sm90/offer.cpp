#include "backends/native/gemm/sm90/family.h"
#include "backends/native/kernels.h"
#include "fusemm/error.h"

namespace fusemm::native {

plan::Offer offer_sm90(const plan::Matmul& matmul, const plan::Request& request) {
  try {
    auto described = sm90::describe(matmul, request);
    if (const auto* refusal = std::get_if<std::string>(&described)) return plan::Offer::refuse(*refusal);
    return offer_of(std::get<sm90::Problem>(std::move(described)));
  } catch (const Error& error) {  // The generators' limits.
    return plan::Offer::refuse(error.what());
  }
}

}  // namespace fusemm::native
