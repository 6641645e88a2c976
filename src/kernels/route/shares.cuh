// What the host decides at launch for a route step. Plain C++: the host includes this too.
#pragma once

namespace fusemm::device {

inline constexpr int kRouteThreads = 512;
inline constexpr int kMostRouteStages = 16;

/// The blocks of the sequence of stages, and then of each map beside it.
struct RouteShares {
  unsigned blocks[kMostRouteStages];
};

}  // namespace fusemm::device
