#pragma once

#include <span>

#include "host/lanes.h"
#include "plan/access.h"

namespace fusemm::cpu {

/// A step's buffers. Lanes stand for consecutive columns, starting at a point.
class Memory {
 public:
  explicit Memory(std::span<void* const> buffers) : buffers_(buffers) {}

  /// Reads `shift` elements further on, and converts to `dtype`.
  void load(const plan::Access& access, plan::Point first, DType dtype, std::span<host::Lane> lanes,
            int64_t shift = 0) const;
  /// Other threads may write other elements meanwhile, even in the same byte.
  void store(const plan::Access& access, plan::Point first, std::span<const host::Lane> lanes, int64_t shift = 0) const;

 private:
  std::span<void* const> buffers_;
};

}  // namespace fusemm::cpu
