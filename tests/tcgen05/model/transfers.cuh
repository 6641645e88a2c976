// Loads and stores, which take effect when they are waited for.
#pragma once

#include "tests/tcgen05/model/hazards.cuh"

namespace fusemm::device::tcgen05::model {

DEVICE uint32& staged_at(const Cell& cell) { return anchor().sm->staged[cell.column][cell.lane]; }
DEVICE Load& unwaited_load(uint32 index) { return anchor().block->loads[warp_number()][index]; }

OUTLINED void start_load(Transfer transfer, uint32* words) {
  meet(Call::kLoad, transfer.address, transfer.lanes << 16 | transfer.count);
  forbid(problem_with_transfer(transfer, warp_number()));
  const uint32 index = this_warp().load_count;
  require(index < kMaxLoads, MODEL_RULE("not modelled: so many loads in flight"));
  unwaited_load(index).words[lane_index()] = words;
  once_locked([&] {
    admit_load(region_of(transfer));
    unwaited_load(index).transfer = transfer;
    this_warp().load_count = index + 1;
  });
  ROLLED
  for (uint32 i = 0; i < transfer.count; ++i) words[i] = kPoison;
}

OUTLINED void finish_loads() {
  meet(Call::kWaitForLoads);
  Warp& warp = this_warp();
  ROLLED
  for (uint32 index = 0; index < warp.load_count; ++index) {
    const Transfer transfer = unwaited_load(index).transfer;
    uint32* const words = unwaited_load(index).words[lane_index()];
    ROLLED
    for (uint32 i = 0; i < transfer.count; ++i) words[i] = at(cell_of_word(transfer, lane_index(), i));
  }
  __syncwarp();
  own_word(warp.unwaited.loads) = 0;
  if (lane_index() == 0) warp.load_count = 0;
  __syncwarp();
}

OUTLINED void start_store(Transfer transfer, const uint32* words) {
  meet(Call::kStore, transfer.address, transfer.lanes << 16 | transfer.count);
  forbid(problem_with_transfer(transfer, warp_number()));
  once_locked([&] { admit_store(region_of(transfer)); });
  ROLLED
  for (uint32 i = 0; i < transfer.count; ++i) staged_at(cell_of_word(transfer, lane_index(), i)) = words[i];
}

OUTLINED void finish_stores() {
  meet(Call::kWaitForStores);
  CellSet& stores = this_warp().unwaited.stores;
  ROLLED
  for (uint32 word = 0; word < kColumns / 32; ++word) {
    ROLLED
    for (uint32 rest = stores.words[lane_index() / 16][word]; rest != 0; rest &= rest - 1) {
      const Cell cell{.lane = threadIdx.x, .column = 32 * word + __ffs(rest) - 1};
      at(cell) = staged_at(cell);
    }
  }
  __syncwarp();
  own_word(stores) = 0;
  __syncwarp();
}

}  // namespace fusemm::device::tcgen05::model
