#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "fusemm/tensor.h"
#include "support/integers.h"

// Between logical tensors and device-format memory, which has strides and holds 4-bit elements two to a byte.
namespace fusemm::host {

/// The bytes from a buffer's address to the end of its last element.
int64_t memory_bytes(const TensorType& type, const Layout& layout);

/// Padding is zero.
std::vector<std::byte> to_memory(const Tensor& tensor, const Layout& layout = {});
/// Leaves padding as it is.
void write_memory(const Tensor& tensor, const Layout& layout, std::span<std::byte> memory);
Tensor from_memory(const TensorType& type, const Layout& layout, std::span<const std::byte> memory);

/// The tensor as memory gives it back: elements that the layout puts in one place become equal.
Tensor as_stored(Tensor tensor, const Layout& layout);

/// Where the elements of some shape lie in an array. In elements; strides may be zero, and a source's negative.
struct Window {
  std::vector<int64_t> strides;
  int64_t base = 0;

  static Window row_major(const Shape& shape);
};

/// Copies every element of `shape`, on all cores. 4-bit elements take a byte each, as in a Tensor.
void copy_window(DType dtype, const Shape& shape, const std::byte* source, const Window& from, std::byte* destination,
                 const Window& to);

}  // namespace fusemm::host
