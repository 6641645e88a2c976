// Which accesses to tensor memory are ordered. Each is checked against all that need not happen before it, and then
// recorded, under the block's lock. Of two that race the later traps, so timing decides no more than the message.
#pragma once

#include "tests/tcgen05/model/runtime.cuh"

namespace fusemm::device::tcgen05::model {

inline constexpr uint32 kAllGroups = 0xff;

DEVICE Region region_of(const Transfer& transfer) {
  const Cell first = decode_address(transfer.address);
  return {(transfer.lanes == 32 ? 3u : 1u) << first.lane / 16, first.column, transfer.count * 32 / transfer.lanes};
}

/// That of a D or an A with `m` rows.
DEVICE Region region_of(uint32 address, uint32 m, uint32 columns) {
  const Cell first = decode_address(address);
  return {m == 128 ? kAllGroups : 0x55u << first.lane / 16, first.column, columns};
}

DEVICE bool overlap(const Region& a, const Region& b) {
  return (a.groups & b.groups) != 0 && a.column < b.column + b.columns && b.column < a.column + a.columns;
}

/// Calls `visit(word, mask)` for the bits of `region` in a set of warp `warp`.
template <class Visit>
DEVICE void for_each_word(CellSet& set, uint32 warp, const Region& region, Visit visit) {
  const uint32 end = region.column + region.columns;
  ROLLED
  for (uint32 first = region.column / 32 * 32; first < end; first += 32) {
    const uint32 from = greatest(region.column, first) - first, to = least(end - first, 32u);
    for (uint32 half = 0; half < 2; ++half) {
      if (region.groups >> (2 * warp + half) & 1) visit(set.words[half][first / 32], ~0u << from & ~0u >> (32 - to));
    }
  }
}

OUTLINED bool touches(CellSet& set, uint32 warp, Region region) {
  uint32 common = 0;
  for_each_word(set, warp, region, [&](uint32 word, uint32 mask) { common |= word & mask; });
  return common != 0;
}

DEVICE void insert(CellSet& set, const Region& region) {
  for_each_word(set, warp_number(), region, [](uint32& word, uint32 mask) { word |= mask; });
}

DEVICE uint32 units_of(uint32 column, uint32 columns) {
  return (2u << (column + columns - 1) / kUnit) - (1u << column / kUnit);
}

DEVICE void require_allocated(const Region& region) {
  require(region.column + region.columns <= kColumns && (units_of(region.column, region.columns) & ~books().units) == 0,
          MODEL_RULE("columns that are not allocated"));
}

/// Whether a load, or a store, of any warp may still be at `region` as far as ours knows.
OUTLINED bool races_with(CellSet Accesses::* kind, Region region) {
  ROLLED
  for (uint32 number = 0; number < kWarps; ++number) {
    Warp& warp = books().warps[number];
    Accesses& unordered = number == warp_number() ? warp.unwaited : warp.unsynced[this_warp().epoch % 2];
    if (touches(unordered.*kind, number, region)) return true;
  }
  return false;
}

/// Whether `conflicts` holds for an operation that may still be running as far as our warp knows.
template <class Conflicts>
DEVICE bool any_in_flight(Conflicts conflicts) {
  const uint32 known = this_warp().known, issued = books().issued;
  require(issued - known < kMaxOperations, MODEL_RULE("not modelled: so many products in flight"));
  ROLLED
  for (uint32 number = known + 1; number <= issued; ++number) {
    if (conflicts(operation(number))) return true;
  }
  return false;
}

DEVICE bool is_in_a_product(const Region& region) {
  return any_in_flight(
      [&](const Operation& other) { return overlap(other.d_cells, region) || overlap(other.a_cells, region); });
}

DEVICE void record(CellSet Accesses::* kind, const Region& region) {
  Warp& warp = this_warp();
  insert(warp.unwaited.*kind, region);
  insert(warp.unsynced[warp.epoch % 2].*kind, region);
}

DEVICE void admit_load(const Region& region) {
  require_allocated(region);
  require(!any_in_flight([&](const Operation& other) { return overlap(other.d_cells, region); }),
          MODEL_RULE("a load of a product's result before its commit has been waited for"));
  require(!touches(this_warp().unwaited.stores, warp_number(), region),
          MODEL_RULE("a load after a store that has not been waited for"));
  record(&Accesses::loads, region);
}

DEVICE void admit_store(const Region& region) {
  require_allocated(region);
  require(!is_in_a_product(region), MODEL_RULE("a store to a product's cells before its commit has been waited for"));
  require(!touches(this_warp().unwaited.loads, warp_number(), region),
          MODEL_RULE("a store after a load that has not been waited for"));
  require(!touches(this_warp().unwaited.stores, warp_number(), region),
          MODEL_RULE("a store after a store that has not been waited for"));
  record(&Accesses::stores, region);
}

/// The manual keeps two products in order only if they have the same accumulator and shape.
DEVICE bool conflict(const Operation& first, const Operation& second) {
  const Region &d = first.d_cells, &next_d = second.d_cells;
  const bool is_pipelined = first.d == second.d && d.groups == next_d.groups && d.columns == next_d.columns;
  return !is_pipelined && (overlap(d, next_d) || overlap(d, second.a_cells) || overlap(first.a_cells, next_d));
}

DEVICE void admit_product(const Operation& product) {
  require_allocated(product.d_cells);
  if (product.a_cells.groups != 0) require_allocated(product.a_cells);
  require(!overlap(product.d_cells, product.a_cells), MODEL_RULE("a product whose D overlaps its A"));
  require(!any_in_flight([&](const Operation& other) { return conflict(other, product); }),
          MODEL_RULE("two products that conflict and are not pipelined"));
  require(!races_with(&Accesses::stores, product.d_cells) && !races_with(&Accesses::stores, product.a_cells),
          MODEL_RULE("a product races with a store, which needs wait_for_stores and then sync_block"));
  require(!races_with(&Accesses::loads, product.d_cells),
          MODEL_RULE("a product races with a load, which needs wait_for_loads and then sync_block"));
}

DEVICE void admit_deallocation(const Region& region) {
  require(!is_in_a_product(region),
          MODEL_RULE("a deallocation of a product's cells before its commit has been waited for"));
  require(!races_with(&Accesses::loads, region) && !races_with(&Accesses::stores, region),
          MODEL_RULE("a deallocation races with a load or a store, which needs its wait and then sync_block"));
}

/// Each thread of a warp has one word of each of its sets.
DEVICE uint32& own_word(CellSet& set) { return set.words[lane_index() / 16][lane_index() % 16]; }

/// The warps learn what the others have waited for. None reads what is written here until all have passed the barrier.
OUTLINED void end_epoch() {
  meet(Call::kSync);
  Warp& warp = this_warp();
  const uint32 epoch = warp.epoch;
  own_word(warp.unsynced[(epoch + 1) % 2].loads) = own_word(warp.unwaited.loads);
  own_word(warp.unsynced[(epoch + 1) % 2].stores) = own_word(warp.unwaited.stores);
  if (lane_index() == 0) warp.known_at_end[epoch % 2] = warp.known;
  __syncthreads();
  if (lane_index() == 0) {
    for (const Warp& other : books().warps) warp.known = greatest(warp.known, other.known_at_end[epoch % 2]);
    warp.epoch = epoch + 1;
  }
  __syncwarp();
}

}  // namespace fusemm::device::tcgen05::model
