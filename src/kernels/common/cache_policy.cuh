// How long L2 keeps what TMA brings. Plain C++: the host includes this too.
#pragma once

namespace fusemm::device {

// The encodings are those of CUTLASS's TMA::CacheHintSm90.
inline constexpr unsigned long long kEvictNormal = 0x1000000000000000;
inline constexpr unsigned long long kEvictFirst = 0x12F0000000000000;

}  // namespace fusemm::device
