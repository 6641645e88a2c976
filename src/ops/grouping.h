#pragma once

#include <string_view>

#include "fusemm/graph.h"

namespace fusemm::ops {

/// A tensor that is being cut into blocks, each with its own scale or zero point.
struct Grouping {
  std::string_view caller;
  TensorType type;
  Shape given_block;  ///< In the last dimensions. The shape of each factor tells the rest.

  [[noreturn]] void refuse(std::string_view cause) const;
  void check_scale(const Value& scale) const;
  /// `factor` in `dtype`, with each element repeated over its block. `role` names it in errors.
  Value spread(const Value& factor, std::string_view role, DType dtype) const;

 private:
  Shape block_for(const Value& factor, std::string_view role, const Shape& counts) const;
};

}  // namespace fusemm::ops
