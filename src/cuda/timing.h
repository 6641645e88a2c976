#pragma once

#include <functional>

namespace fusemm::cuda {

/// Captures `enqueue(i, stream)` for i in [0, launches) in one CUDA graph. Then, `repeats` times: sleeps 4 ms, replays
/// the graph untimed, and replays it between two events. Returns the median in microseconds per launch.
double time_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats = 9);
/// The same without sleeping, for work too brief to reach the card's power limit.
double time_short_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats);

}  // namespace fusemm::cuda
