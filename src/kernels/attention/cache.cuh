// Brings a segment's keys and values through a pipeline in shared memory, and hands them out as tensor core fragments.
//
// The copies are cp.async and not TMA, which could neither gather small pages nor leave out the unused
// slots of a page. Those become zeros here, so nothing that they hold matters.
#pragma once

#include "kernels/attention/segments.cuh"
#include "kernels/common/mma_sync.cuh"

namespace fusemm::device::attention {

/// 16 outer by 16 inner elements, in the order of mma.sync's A operand: the outer half changes first.
struct Fragment {
  uint32 quarters[4];
};

template <class C>
class CachePipeline {
  static constexpr int kLineBytes = C::kHeadSize * C::Cache::kBits / 8;
  static constexpr int kChunks = kLineBytes / 16;
  static constexpr int kWarpKeys = C::kKeys / C::kWarps;  ///< Those that one warp copies. They lie in one page.
  /// Warps that do not share keys have pipelines of their own.
  static constexpr bool kShared = C::Orientation::kWarpsShareKeys;
  static constexpr int kTileBytes = (kShared ? C::kKeys : kWarpKeys) * kLineBytes;

 public:
  static constexpr bool kWidens = C::Cache::kBits == 8;
  /// One ldmatrix gives this many fragments, each for 16 dimensions.
  static constexpr int kFragments = kWidens ? 2 : 1;

  DEVICE CachePipeline(const Problem& p, const Segment& segment, char* memory, int warp)
      : p_(p), segment_(segment), memory_(memory), warp_(warp), page_(page_of(lane_index())) {}

  /// Starts this warp's copies for a step, as one group. Call it for every step in turn, even past the end.
  /// Each lane finds the lines of one step in 32. Its page is asked for early, as the answer queues behind the copies.
  DEVICE void fetch(uint32 step, int stage) {
    if (step % 32 == 0) locate(step + lane_index());
    const char* keys = from_lane(keys_, step % 32);
    const char* values = from_lane(values_, step % 32);
    if (segment_.first_key + static_cast<int>(step) * C::kKeys < segment_.end) {
      copy(keys, p_.keys.strides[1], first_key(step), 2 * stage);
      copy(values, p_.values.strides[1], first_key(step), 2 * stage + 1);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step % 32 == 16) page_ = page_of(step + 16 + lane_index());
  }

  /// Returns once this thread's copies for the oldest step have arrived.
  static DEVICE void wait() { asm volatile("cp.async.wait_group %0;" ::"n"(C::kStages - 1) : "memory"); }

  /// Keys are outer and dimensions inner. Widening leaves the latter in the order of `key_dimension`.
  DEVICE void read_keys(Fragment (&into)[kFragments], int stage, int first_key, int index) const {
    uint32 words[4];
    load_matrices<false>(words, chunk(2 * stage, first_key + lane_index() % 16, 2 * index + lane_index() / 16));
    UNROLL
    for (int i = 0; i < 4 * kFragments; ++i) {
      into[i / 4].quarters[i % 4] = kWidens ? widened(words[i / 4 * 2 + i % 2], i / 2 % 2) : words[i % 4];
    }
  }

  /// Dimensions are outer, in the order of `value_dimension`, and keys inner.
  DEVICE void read_values(Fragment (&into)[kFragments], int stage, int first_key, int index) const {
    const int lane = lane_index();
    const int key = kWidens ? lane % 16 : lane % 8 + lane / 16 * 8;
    uint32 words[4];
    load_matrices<true>(words, chunk(2 * stage + 1, first_key + key, 2 * index + (kWidens ? lane / 16 : lane / 8 % 2)));
    UNROLL
    for (int i = 0; i < 4 * kFragments; ++i) {
      // ldmatrix transposes pairs of bytes, so a word holds two dimensions of each of two keys.
      into[i / 4].quarters[i % 4] = kWidens ? widened(__byte_perm(words[i / 2], 0, 0x3120), i % 2) : words[i % 4];
    }
  }

  /// The first of the two adjacent dimensions, out of 16, that this thread has in a key fragment's inner `half`.
  static DEVICE int key_dimension(int half) {
    return kWidens ? lane_index() % 4 * 4 + 2 * half : lane_index() % 4 * 2 + 8 * half;
  }
  static DEVICE int value_dimension(int outer) { return kWidens ? outer % 8 * 2 + outer / 8 : outer; }

 private:
  static DEVICE uint32 widened(uint32 word, int half) { return widen_pair<e4m3>(word, half); }

  static DEVICE const char* from_lane(const char* address, int lane) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64>(address), lane));
  }

  DEVICE int first_key(int step) const { return segment_.first_key + step * C::kKeys + warp_ * kWarpKeys; }

  /// Chunks of 16 bytes are swizzled, so that eight keys' lie in different banks.
  DEVICE char* chunk(int tile, uint32 key, uint32 index) const {
    return memory_ + tile * kTileBytes + key * kLineBytes + (index ^ (kChunks < 8 ? key / 2 % 4 : key % 8)) * 16;
  }

  DEVICE Division place_of(int step) const { return divide(least(first_key(step), p_.capacity - 1), p_.page_size); }

  DEVICE int page_of(int step) const {
    if (p_.page_table.data == nullptr) return segment_.request;
    return load<s32>(address_in(p_.page_table, segment_.request, place_of(step).quotient), 0);
  }

  DEVICE void locate(int step) {
    const int page = clamped(page_, p_.pages - 1), slot = place_of(step).remainder;
    keys_ = address_in(p_.keys, page, slot, segment_.kv_head);
    values_ = address_in(p_.values, page, slot, segment_.kv_head);
  }

  DEVICE void copy(const char* first_line, int64 stride, int first_key, int tile) const {
    constexpr int kLinesAtOnce = 32 / kChunks;
    const uint32 index = threadIdx.x % kChunks, own = threadIdx.x % 32 / kChunks;
    const char* from = first_line + own * stride + index * 16;
    const uint32 visible = greatest(segment_.end - segment_.begin, 0), first = first_key - segment_.begin + own;
    UNROLL
    for (int line = 0; line < kWarpKeys; line += kLinesAtOnce, from += kLinesAtOnce * stride) {
      const char* to = chunk(tile, (kShared ? warp_ * kWarpKeys : 0) + line + own, index);
      // Evict-first would gain 1% to 3%, but with a policy ptxas 13.0 sometimes writes an illegal instruction here.
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                   "r"(first + line < visible ? 16 : 0)
                   : "memory");
    }
  }

  const Problem& p_;
  const Segment& segment_;
  char* const memory_;
  const int warp_;
  int page_;
  const char *keys_, *values_;
};

}  // namespace fusemm::device::attention
