// Where the blocks of a cluster bring their parts of one sequence, which spares them three trips to L2. The rows are
// dealt out among the blocks in turn, and each gets every block's record of its own rows.
#pragma once

#include "kernels/attention/record.cuh"
#include "kernels/common/barrier.cuh"

namespace fusemm::device::attention {

template <class C>
struct Inbox {
  Barrier arrived;
  alignas(16) float records[ceil_div(C::kRows, C::kCluster)][C::kCluster][kRecordFloats<C>];

  /// Called by all threads of the cluster.
  DEVICE void open() {
    if (threadIdx.x == 0) arrived.init(1);
    publish_barriers(C::kCluster);
  }

  /// Sends a part of this block's record to the row's owner. The tail goes with the first.
  DEVICE void post(const Part& part, const Line<C>& line) const {
    const int owner = line.row % C::kCluster;
    const uint32 record = in_block(shared_address(records[line.row / C::kCluster][cluster_rank()]), owner);
    const uint32 barrier = in_block(arrived.address(), owner);
    const auto bits = [](float value) { return __float_as_uint(value); };
    const auto& [sums, tail] = part;
    if (line.exists)
      send(record + 4 * line.dimension, uint4{bits(sums.x), bits(sums.y), bits(sums.z), bits(sums.w)}, barrier);
    if (line.dimension == 0) send(record + 4 * C::kValueSize, uint2{bits(tail.x), bits(tail.y)}, barrier);
  }

  /// Returns how many of the `rows` are this block's. `arrived` then waits for their records.
  DEVICE int expect(int rows) {
    const int own = ceil_div(rows - cluster_rank(), C::kCluster);
    if (threadIdx.x == 0 && own > 0) arrived.arrive_expecting(own * C::kCluster * 4 * (C::kValueSize + 2));
    return own;
  }
};

}  // namespace fusemm::device::attention
