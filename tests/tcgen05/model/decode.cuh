// What the PTX manual says of descriptors and layouts, for tcgen05.mma.cta_group::1.kind::f16 and for loads and stores.
// Plain C++, so that host tests can include it. A `problem_with_*` function returns the broken rule, or null.
#pragma once

#define MODEL_RULE(text) "tcgen05 model: " text

namespace fusemm::device::tcgen05::model {

inline constexpr unsigned kLanes = 128, kColumns = 512;
inline constexpr unsigned kK = 16;  ///< The depth of every product.

constexpr unsigned bits(unsigned long long word, int first, int last) {
  return static_cast<unsigned>(word >> first & ((2ull << (last - first)) - 1));
}

// The instruction descriptor.

struct Instruction {
  unsigned m, n;
  bool is_bf16;
  bool negates;  ///< Whether just one of A and B is negated.
  bool a_is_mn_major, b_is_mn_major;
};

constexpr Instruction decode_instruction(unsigned word) {
  return {.m = bits(word, 24, 28) * 16,
          .n = bits(word, 17, 22) * 8,
          .is_bf16 = bits(word, 7, 9) == 1,
          .negates = bits(word, 13, 13) != bits(word, 14, 14),
          .a_is_mn_major = bits(word, 15, 15) == 1,
          .b_is_mn_major = bits(word, 16, 16) == 1};
}

constexpr const char* problem_with_instruction(unsigned word) {
  const unsigned d_type = bits(word, 4, 5), a_type = bits(word, 7, 9), b_type = bits(word, 10, 12);
  const unsigned m = decode_instruction(word).m, n = decode_instruction(word).n;
  if (word & (1u << 3 | 1u << 6 | 1u << 23 | 1u << 29)) return MODEL_RULE("reserved bits in an instruction descriptor");
  if (d_type > 1 || a_type > 1 || b_type > 1) return MODEL_RULE("an illegal type");
  // Recent editions of the manual allow steps of 8 with either M. Earlier ones do not.
  if ((m != 64 && m != 128) || n == 0 || n > 256 || (m == 128 && n % 16 != 0)) return MODEL_RULE("an illegal shape");
  if (bits(word, 0, 2) != 0) return MODEL_RULE("not modelled: sparsity");
  if (bits(word, 30, 31) != 0) return MODEL_RULE("not modelled: the shift of .ws");
  if (d_type == 0) return MODEL_RULE("not modelled: f16 accumulators");
  if (a_type != b_type) return MODEL_RULE("not modelled: A and B of different types");
  return nullptr;
}

// The shared memory descriptor.

/// All in bytes.
struct Matrix {
  unsigned start, leading_offset, stride_offset;
  unsigned width;  ///< Of each of the 8 rows of a swizzle pattern: 32, 64, 128, or 16 without a swizzle.
};

constexpr Matrix decode_matrix(unsigned long long descriptor) {
  const unsigned mode = bits(descriptor, 61, 63);
  return {.start = bits(descriptor, 0, 13) * 16,
          .leading_offset = bits(descriptor, 16, 29) * 16,
          .stride_offset = bits(descriptor, 32, 45) * 16,
          .width = mode == 0 ? 16 : 256u >> mode / 2};
}

/// The manual's canonical layouts. `mn` is the row of A or the column of B.
constexpr unsigned address_before_swizzle(const Matrix& matrix, bool is_mn_major, unsigned mn, unsigned k) {
  const auto [start, leading, stride, width] = matrix;
  const bool is_swizzled = width > 16;
  if (!is_mn_major) return start + mn % 8 * width + mn / 8 * stride + k % 8 * 2 + k / 8 * (is_swizzled ? 16 : leading);
  const unsigned along_mn = is_swizzled ? leading : stride, along_k = is_swizzled ? stride : leading;
  return start + mn * 2 % width + mn * 2 / width * along_mn + k % 8 * width + k / 8 * along_k;
}

/// Where in shared memory element (mn, k) of an operand is. The swizzle acts on the whole address.
constexpr unsigned element_address(const Matrix& matrix, bool is_mn_major, unsigned mn, unsigned k) {
  const unsigned address = address_before_swizzle(matrix, is_mn_major, mn, k);
  return address ^ (address >> 3 & (matrix.width - 16));
}

/// The end of the last pattern row that an operand with `extent` rows or columns reaches.
constexpr unsigned end_address(const Matrix& matrix, bool is_mn_major, unsigned extent) {
  return (address_before_swizzle(matrix, is_mn_major, extent - 1, kK - 1) | (matrix.width - 1)) + 1;
}

/// An operand may start part of the way along the first row of a pattern, provided that it ends in that row too.
constexpr bool has_aligned_patterns(const Matrix& matrix, bool is_mn_major, unsigned extent) {
  if (matrix.width == 16) return true;
  const unsigned pattern = 8 * matrix.width, skipped = matrix.start % pattern;
  const unsigned row_bytes = 2 * (is_mn_major ? extent : kK);
  const bool uses_leading = row_bytes > matrix.width, uses_stride = is_mn_major || extent > 8;
  return (skipped == 0 || skipped + row_bytes <= matrix.width) &&
         (!uses_leading || matrix.leading_offset % pattern == 0) &&
         (!uses_stride || matrix.stride_offset % pattern == 0);
}

constexpr const char* problem_with_matrix(unsigned long long descriptor, bool is_mn_major, unsigned extent) {
  const unsigned mode = bits(descriptor, 61, 63);
  if (bits(descriptor, 14, 15) || bits(descriptor, 30, 31) || bits(descriptor, 46, 48) != 1 || bits(descriptor, 53, 60))
    return MODEL_RULE("reserved or fixed bits in a matrix descriptor");
  if (mode == 1 && !is_mn_major) return MODEL_RULE("not modelled: a swizzle of 32-byte atoms");
  if (mode % 2 == 1) return MODEL_RULE("an illegal swizzle mode");
  if (bits(descriptor, 49, 51) != 0) return MODEL_RULE("not modelled: a base offset");
  if (bits(descriptor, 52, 52) != 0) return MODEL_RULE("not modelled: an absolute leading address");
  if (!has_aligned_patterns(decode_matrix(descriptor), is_mn_major, extent))
    return MODEL_RULE("a misaligned swizzle pattern");
  return nullptr;
}

// Tensor memory.

struct Cell {
  unsigned lane, column;
};

constexpr Cell decode_address(unsigned address) { return {.lane = address >> 16, .column = address & 0xffff}; }

/// The lane of a row of D or A, counted from the lane of their address: Layout D for M = 128, Layout F for M = 64.
constexpr unsigned lane_of_row(unsigned m, unsigned row) { return m == 128 ? row : row / 16 * 32 + row % 16; }

/// The cell of element (row, k) of A. An even k is in its low half.
constexpr Cell cell_of_a(unsigned address, unsigned m, unsigned row, unsigned k) {
  const Cell first = decode_address(address);
  return {.lane = first.lane + lane_of_row(m, row), .column = first.column + k / 2};
}

constexpr Cell cell_of_d(unsigned address, unsigned m, unsigned row, unsigned n) {
  const Cell first = decode_address(address);
  return {.lane = first.lane + lane_of_row(m, row), .column = first.column + n};
}

/// The manual names no such rule, but Triton keeps to it.
constexpr bool is_aligned(unsigned address) { return decode_address(address).column % 4 == 0; }

constexpr const char* problem_with_d(unsigned address, const Instruction& instruction) {
  if (!is_aligned(address)) return MODEL_RULE("a matrix that does not start at a multiple of 4 columns");
  const unsigned lane = decode_address(address).lane;
  return lane == 0 || (lane == 16 && instruction.m == 64) ? nullptr : MODEL_RULE("an illegal lane alignment");
}

constexpr const char* problem_with_a(unsigned address, unsigned d, const Instruction& instruction) {
  if (!is_aligned(address)) return MODEL_RULE("a matrix that does not start at a multiple of 4 columns");
  if (instruction.a_is_mn_major) return MODEL_RULE("a transposed A in tensor memory");
  if (decode_address(address).lane != decode_address(d).lane) return MODEL_RULE("A and D differ in lane alignment");
  return nullptr;
}

/// A load or a store of `count` words for each thread: .32x32b with 32 lanes, and with 16 .16x32bx2, whose second
/// access is `count` columns after the first.
struct Transfer {
  unsigned address, lanes, count;
};

constexpr Cell cell_of_word(const Transfer& transfer, unsigned thread, unsigned word) {
  const Cell first = decode_address(transfer.address);
  return {.lane = first.lane + thread % transfer.lanes,
          .column = first.column + thread / transfer.lanes * transfer.count + word};
}

constexpr const char* problem_with_transfer(const Transfer& transfer, unsigned warp) {
  const unsigned lane = decode_address(transfer.address).lane;
  if (lane / 32 != warp % 4 || lane % 32 + transfer.lanes > 32) return MODEL_RULE("a lane outside the warp's quarter");
  if (lane % 16 != 0) return MODEL_RULE("not modelled: 16 lanes that are not half of a quarter");
  return nullptr;
}

constexpr const char* problem_with_column_count(unsigned columns) {
  const bool is_legal = columns >= 32 && columns <= kColumns && (columns & (columns - 1)) == 0;
  return is_legal ? nullptr : MODEL_RULE("a column count that is not a power of two from 32 to 512");
}

}  // namespace fusemm::device::tcgen05::model
