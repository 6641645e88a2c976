#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"

// Plans as text, for explanations and tests.
//
// The axes are b, m and n, and k. An access lists its terms from the coarsest stride to the finest, as in
// `scale[n/128,k/128]`. A stride is shown only where the view is not dense, and an offset comes last: `x[m*576,k,+8]`.
// Attention has b for requests, q for their tokens' heads, h for KV heads, p for pages, k for their keys' heads, and d.
// A type's name is a conversion or a rounding to it. Values that are used twice, or are long, get the names t0, t1, ...
namespace fusemm::plan {

inline std::string_view precision_text(Precision precision) {
  return std::array{"fast", "precise", "highest"}.at(static_cast<std::size_t>(precision));
}

/// A line for each named value and each store, such as `out0[m,n] = e4m3(clamp(-448, t0 / scale, 448))`.
std::vector<std::string> formulas_of(const Expression& expression, const Point& extent,
                                     std::span<const Buffer> buffers);
std::vector<std::string> formulas_of(const Step& step, std::span<const Buffer> buffers);

/// A heading, a matmul's operands, then the formulas. Every line ends in a newline.
std::string to_string(const Step& step, std::span<const Buffer> buffers);
/// The prepare steps, marked so, then the others.
std::string to_string(const Plan& plan);

}  // namespace fusemm::plan
