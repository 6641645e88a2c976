#include "host/memory.h"

#include <algorithm>
#include <cstring>

#include "host/encoding.h"
#include "ir/layout.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusemm::host {
namespace {

constexpr int64_t kGrain = 1 << 18;

struct Loop {
  int64_t size = 1, from = 1, to = 1;
};

// Innermost first, with neighbours merged where both sides allow. Never empty.
std::vector<Loop> loops_of(const Shape& shape, const Window& from, const Window& to) {
  std::vector<Loop> loops;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    const Loop next{shape[i], from.strides[i], to.strides[i]};
    const auto continues = [&](const Loop& last) {
      return next.from == last.from * last.size && next.to == last.to * last.size;
    };
    if (!loops.empty() && continues(loops.back())) {
      loops.back().size *= next.size;
    } else {
      loops.push_back(next);
    }
  }
  if (loops.empty()) loops.emplace_back();
  return loops;
}

template <int64_t kBytes>
void copy_run(const std::byte* source, std::byte* destination, Loop run) {
  if (run.from == 1 && run.to == 1) {
    std::memcpy(destination, source, run.size * kBytes);
    return;
  }
  for (int64_t i = 0; i < run.size; ++i) {
    std::memcpy(destination + i * run.to * kBytes, source + i * run.from * kBytes, kBytes);
  }
}

Window window_of(const TensorType& type, const Layout& layout) { return {ir::complete_layout(type, layout).strides}; }

// The memory that the elements reach.
template <class Byte>
std::span<Byte> used_part(std::span<Byte> memory, const TensorType& type, const Layout& layout) {
  const int64_t needed = memory_bytes(type, layout);
  if (std::ssize(memory) < needed) fail("{} needs {} bytes, but has {}", to_string(type), needed, memory.size());
  return memory.first(needed);
}

std::vector<std::byte> unpack_nibbles(std::span<const std::byte> packed, DType dtype) {
  const int sign = ir::is_integer(dtype) && ir::info(dtype).has_sign ? 8 : 0;
  std::vector<std::byte> nibbles(2 * packed.size());
  parallel_for(std::ssize(nibbles), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int code = std::to_integer<int>(packed[i >> 1] >> (i & 1) * 4) & 0xf;
      nibbles[i] = static_cast<std::byte>((code ^ sign) - sign);
    }
  });
  return nibbles;
}

void pack_nibbles(std::span<const std::byte> nibbles, std::span<std::byte> packed) {
  parallel_for(std::ssize(packed), kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) packed[i] = (nibbles[2 * i] & std::byte{0xf}) | nibbles[2 * i + 1] << 4;
  });
}

}  // namespace

Window Window::row_major(const Shape& shape) { return {ir::row_major_strides(shape)}; }

void copy_window(DType dtype, const Shape& shape, const std::byte* source, const Window& from, std::byte* destination,
                 const Window& to) {
  const int64_t elements = TensorType{dtype, shape}.elements();
  if (elements == 0) return;
  const std::vector<Loop> loops = loops_of(shape, from, to);
  const int64_t bytes = ir::bytes_of(dtype, 1);
  auto* copy = &copy_run<1>;
  encoding::dispatch(dtype, [&]<class E>(E) { copy = &copy_run<sizeof(typename E::Bits)>; });
  parallel_for(elements, ir::may_overlap(shape, to.strides) ? elements : kGrain, [&](int64_t next, int64_t end) {
    while (next < end) {
      int64_t read = from.base, write = to.base, rest = next;
      for (const Loop& loop : loops) {
        read += rest % loop.size * loop.from;
        write += rest % loop.size * loop.to;
        rest /= loop.size;
      }
      Loop run = loops.front();
      run.size = std::min(run.size - next % run.size, end - next);
      copy(source + read * bytes, destination + write * bytes, run);
      next += run.size;
    }
  });
}

int64_t memory_bytes(const TensorType& type, const Layout& layout) {
  return ir::span_bytes(type, ir::complete_layout(type, layout));
}

std::vector<std::byte> to_memory(const Tensor& tensor, const Layout& layout) {
  std::vector<std::byte> memory(memory_bytes(tensor.type(), layout));
  write_memory(tensor, layout, memory);
  return memory;
}

Tensor as_stored(Tensor tensor, const Layout& layout) {
  if (layout.strides.empty() || !ir::may_overlap(tensor.type().shape, layout.strides)) return tensor;
  return from_memory(tensor.type(), layout, to_memory(tensor, layout));
}

void write_memory(const Tensor& tensor, const Layout& layout, std::span<std::byte> memory) {
  const TensorType& type = tensor.type();
  const Window dense = Window::row_major(type.shape);
  const Window window = window_of(type, layout);
  memory = used_part(memory, type, layout);
  if (!ir::is_sub_byte(type.dtype))
    return copy_window(type.dtype, type.shape, tensor.bytes().data(), dense, memory.data(), window);
  if (window.strides == dense.strides && type.elements() % 2 == 0) return pack_nibbles(tensor.bytes(), memory);
  std::vector<std::byte> nibbles = unpack_nibbles(memory, type.dtype);
  copy_window(type.dtype, type.shape, tensor.bytes().data(), dense, nibbles.data(), window);
  pack_nibbles(nibbles, memory);
}

Tensor from_memory(const TensorType& type, const Layout& layout, std::span<const std::byte> memory) {
  Tensor tensor(type);
  memory = used_part(memory, type, layout);
  std::vector<std::byte> nibbles;
  if (ir::is_sub_byte(type.dtype)) memory = nibbles = unpack_nibbles(memory, type.dtype);
  copy_window(type.dtype, type.shape, memory.data(), window_of(type, layout), tensor.bytes().data(),
              Window::row_major(type.shape));
  return tensor;
}

}  // namespace fusemm::host
