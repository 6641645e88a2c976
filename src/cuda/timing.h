#pragma once

#include <functional>

namespace fusemm::cuda {

/// Captures `enqueue(i, stream)` for i in [0, launches) in one CUDA graph. Then, `repeats` times: sleeps 4 ms, replays
/// the graph untimed, and replays it between two events. Returns the median in microseconds per launch.
double time_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats = 9);
/// The same with sleeps in proportion to the work, which is quicker where that is short.
double time_short_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats);

}  // namespace fusemm::cuda
