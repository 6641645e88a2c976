#include "support/parallel.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <atomic>
#include <thread>

namespace fusemm {
namespace {

TEST(ParallelFor, StartsNoThreadForACoreThatItMayNotUse) {
  std::atomic<int> elsewhere = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    parallel_for(20, 1, [&, own = std::this_thread::get_id()](int64_t /*begin*/, int64_t /*end*/) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (std::this_thread::get_id() != own) ++elsewhere;
    });
  }).join();
  EXPECT_EQ(elsewhere, 0);
}

}  // namespace
}  // namespace fusemm
