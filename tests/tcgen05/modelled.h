#pragma once

#include <string>
#include <vector>

#include "cuda/stand_in.h"

namespace fusemm::tcgen05_test {

/// Replaces a text that occurs once in one of the kernels' headers.
struct Edit {
  std::string header, from, to;
};

/// While one exists a Hopper GPU passes for a B200, with model/ in the place of kernels/common/tcgen05.cuh. Without a
/// GPU, what is planned for sm_100 is still compiled so, for sm_90.
class Modelled {
 public:
  explicit Modelled(const std::vector<Edit>& edits = {});

 private:
  cuda::StandIn stand_in_;
};

}  // namespace fusemm::tcgen05_test
