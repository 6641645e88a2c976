// A *sequence* is one request's keys for one tile of rows, and a *segment* the part of it that one block takes.
// Its keys go by their positions in the request's room, which differ from their numbers only in a ring.
#pragma once

#include "kernels/attention/problem.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/memory.cuh"

namespace fusemm::device::attention {

DEVICE char* address_in(const View& view, uint32 a, uint32 b = 0, uint32 c = 0) {
  return view.data + a * view.strides[0] + b * view.strides[1] + c * view.strides[2];
}

DEVICE int clamped(int value, int most) { return least(greatest(value, 0), most); }

/// The numbers of a request's keys are from `start` up to `length`.
struct Extent {
  int start, length;
};

/// A request's part of the query. If that is packed, tokens of no request may follow, up to `next`.
struct Tokens {
  int batch, first, count, next;
};

struct Segment {
  int request, kv_head, row_tile;
  Extent extent;
  Tokens tokens;
  int rows;                 ///< Those of the tile that exist.
  int first_key, end;       ///< In a paged cache it starts at a multiple of C::kUnitKeys.
  int first_block, blocks;  ///< Those that share the sequence.
  bool ends_a_share;        ///< Otherwise the last of those blocks has more to do.
  int piece;                ///< With C::kInPieces, pieces stand for the blocks above, and this is its own.
};

/// The segment's own number among those that share its sequence.
template <class C>
DEVICE uint32 block_of(const Segment& segment) {
  return C::kInPieces ? segment.piece : blockIdx.x;
}

/// One of a segment's rows. Those that do not exist repeat an earlier token.
struct Row {
  int token, head;

  DEVICE Row(const Problem& p, const Segment& segment, int rows_per_tile, int index) {
    const Division row = divide(segment.row_tile * rows_per_tile + index, p.group);
    token = least(row.quotient, segment.tokens.count - 1);
    head = segment.kv_head * p.group.value + row.remainder;
  }
};

/// Where a key lies. Asking for its page apart from using it lets the load go early.
class Pages {
 public:
  DEVICE Pages(const Problem& p, const Segment& segment) : p_(p), request_(segment.request) {}

  DEVICE int slot_of(int key) const { return place_of(key).remainder; }

  DEVICE int entry_of(int key) const {
    if (p_.page_table.data == nullptr) return request_;
    return load<s32>(address_in(p_.page_table, request_, place_of(key).quotient), 0);
  }

  DEVICE int page_in(int entry) const { return clamped(entry, p_.pages - 1); }

 private:
  DEVICE Division place_of(int key) const { return divide(least(key, p_.capacity - 1), p_.page_size); }

  const Problem& p_;
  const int request_;
};

}  // namespace fusemm::device::attention
