#include "cuda/timing.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/stream.h"
#include "support/text.h"

namespace fusemm::cuda {
namespace {

// Lets the GPU leave its power limit, so that every sample starts from the same clocks.
constexpr double kRestUs = 4000;

Owned<CUevent> make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "making an event");
  return {event, driver().cuEventDestroy};
}

double time_replay_us(const CapturedGraph& graph, CUstream stream) {
  const Owned<CUevent> start = make_event();
  const Owned<CUevent> stop = make_event();
  graph.launch(stream);
  check(driver().cuEventRecord(start.get(), stream), "recording an event");
  graph.launch(stream);
  check(driver().cuEventRecord(stop.get(), stream), "recording an event");
  synchronize(stream);
  float milliseconds = 0;
  check(driver().elapsed_time(&milliseconds, start.get(), stop.get()), "reading the time between events");
  return 1e3 * milliseconds;
}

double median_us(const std::function<void(int, void*)>& enqueue, int launches, int repeats, bool briefly) {
  if (launches < 1 || repeats < 1) fail("cannot time {} launches {} times", launches, repeats);
  const CapturedGraph graph([&](void* stream) {
    for (int i = 0; i < launches; ++i) enqueue(i, stream);
  });
  synchronize(nullptr);  // The caller may have prepared the operands there.
  const Stream stream;
  std::vector<double> samples(repeats);
  double last_us = 0;
  for (double& sample : samples) {
    constexpr double kRestPerReplay = 8;
    const double rest_us = briefly ? std::min(kRestUs, kRestPerReplay * last_us) : kRestUs;
    std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(rest_us));
    sample = last_us = time_replay_us(graph, static_cast<CUstream>(stream.get()));
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2] / launches;
}

}  // namespace

double time_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats) {
  return median_us(enqueue, launches, repeats, /*briefly=*/false);
}

double time_short_launches(const std::function<void(int, void*)>& enqueue, int launches, int repeats) {
  return median_us(enqueue, launches, repeats, /*briefly=*/true);
}

}  // namespace fusemm::cuda
