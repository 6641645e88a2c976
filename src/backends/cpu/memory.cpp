#include "backends/cpu/memory.h"

#include <algorithm>
#include <atomic>

namespace fusemm::cpu {
namespace {

// Cuts the lanes into pieces that are evenly spaced in memory, and calls `visit(offset, stride, piece)` for each.
template <class Lanes, class Visit>
void for_each_piece(const plan::Access& access, plan::Point point, Lanes lanes, const Visit& visit) {
  while (!lanes.empty()) {
    int64_t length = std::ssize(lanes);
    int64_t stride = 0;
    for (const plan::Term& term : access.terms) {
      if (term.axis != plan::Column) continue;
      if (term.divisor == 1) stride += term.stride;
      const int64_t period = term.divisor == 1 ? term.modulus : term.divisor;
      if (period != 0) length = std::min(length, period - point[plan::Column] % period);
    }
    visit(access.offset(point), stride, lanes.first(length));
    lanes = lanes.subspan(length);
    point[plan::Column] += length;
  }
}

void store_nibble(std::byte* memory, DType dtype, int64_t index, const host::Lane& lane) {
  const std::atomic_ref<std::byte> pair(memory[index / 2]);
  std::byte before = pair.load(std::memory_order_relaxed);
  std::byte after{};
  do {
    after = before;
    host::write_lanes(&after, dtype, index % 2, 1, {&lane, 1});
  } while (!pair.compare_exchange_weak(before, after, std::memory_order_relaxed));
}

}  // namespace

void Memory::load(const plan::Access& access, plan::Point first, DType dtype, std::span<host::Lane> lanes,
                  int64_t shift) const {
  const auto* memory = static_cast<const std::byte*>(buffers_[access.buffer]);
  for_each_piece(access, first, lanes, [&](int64_t offset, int64_t stride, std::span<host::Lane> piece) {
    host::read_lanes(memory, access.dtype, offset + shift, stride, piece);
  });
  if (dtype != access.dtype) host::convert_lanes(lanes, access.dtype, dtype);
}

void Memory::store(const plan::Access& access, plan::Point first, std::span<const host::Lane> lanes,
                   int64_t shift) const {
  auto* memory = static_cast<std::byte*>(buffers_[access.buffer]);
  for_each_piece(access, first, lanes, [&](int64_t offset, int64_t stride, std::span<const host::Lane> piece) {
    offset += shift;
    if (!ir::is_sub_byte(access.dtype)) return host::write_lanes(memory, access.dtype, offset, stride, piece);
    for (int64_t i = 0; i < std::ssize(piece); ++i) store_nibble(memory, access.dtype, offset + i * stride, piece[i]);
  });
}

}  // namespace fusemm::cpu
