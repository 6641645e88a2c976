#pragma once

#include <stdexcept>

namespace fusemm {

/// The one exception that the library throws. Its message names the operation, the shapes and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fusemm
