#include <algorithm>

#include "eval/operations.h"
#include "host/memory.h"
#include "ir/layout.h"
#include "support/text.h"

// Every movement of data is a copy between two strided windows.
namespace fusemm::eval {
namespace {

using host::Window;
using ir::Dims;

Window whole(const Tensor& tensor) { return Window::row_major(tensor.type().shape); }

// Makes a window take every `step`th element of a dimension, from `start` on.
void narrow(Window& window, std::size_t dimension, int64_t start, int64_t step = 1) {
  window.base += start * window.strides[dimension];
  window.strides[dimension] *= step;
}

void copy(const Shape& shape, const Tensor& source, const Window& from, Tensor& destination, const Window& to) {
  host::copy_window(source.type().dtype, shape, source.bytes().data(), from, destination.bytes().data(), to);
}

Tensor copy_of(const Shape& shape, const Tensor& source, const Window& from) {
  Tensor result({source.type().dtype, shape});
  copy(shape, source, from, result, whole(result));
  return result;
}

Tensor broadcast(const Shape& shape, const Tensor& source, const Dims& dimensions) {
  const Window dense = whole(source);
  Window from{Dims(shape.size(), 0)};
  for (std::size_t i = 0; i < dimensions.size(); ++i) from.strides[dimensions[i]] = dense.strides[i];
  return copy_of(shape, source, from);
}

Tensor slice(const Shape& shape, const Tensor& source, const ir::SliceAttributes& slice) {
  Window from = whole(source);
  for (std::size_t i = 0; i < shape.size(); ++i) narrow(from, i, slice.start[i], shape[i] > 1 ? slice.step[i] : 1);
  return copy_of(shape, source, from);
}

Tensor reverse(const Shape& shape, const Tensor& source, const Dims& dimensions) {
  Window from = whole(source);
  for (const int64_t i : dimensions) narrow(from, i, shape[i] - 1, -1);
  return copy_of(shape, source, from);
}

Tensor pad(const Shape& shape, const Tensor& source, const Tensor& filler, const ir::PadAttributes& pad) {
  Tensor result = broadcast(shape, filler, {});
  Window from = whole(source);
  Window to = whole(result);
  Shape kept = source.type().shape;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const int64_t step = pad.interior[i] + 1;
    const auto cut_by = [&](int64_t edge) { return edge < 0 ? ceil_div(-edge, step) : 0; };
    const int64_t first = cut_by(pad.low[i]);
    kept[i] -= first + cut_by(pad.high[i]);
    if (kept[i] <= 0) return result;
    narrow(from, i, first);
    narrow(to, i, pad.low[i] + first * step, kept[i] > 1 ? step : 1);
  }
  copy(kept, source, from, result, to);
  return result;
}

Tensor concatenate(const TensorType& type, Operands parts, int64_t dimension) {
  Tensor result(type);
  Window to = whole(result);
  for (const Tensor* part : parts) {
    copy(part->type().shape, *part, whole(*part), result, to);
    narrow(to, dimension, part->type().shape[dimension]);
  }
  return result;
}

// Starts are clamped so that the window fits.
Window dynamic_window(const Tensor& tensor, const Shape& sizes, Operands starts) {
  Window window = whole(tensor);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const auto last = static_cast<double>(tensor.type().shape[i] - sizes[i]);
    narrow(window, i, static_cast<int64_t>(std::clamp(starts[i]->at(0), 0.0, last)));
  }
  return window;
}

Tensor dynamic_update_slice(Tensor result, const Tensor& update, Operands starts) {
  const Shape& sizes = update.type().shape;
  copy(sizes, update, whole(update), result, dynamic_window(result, sizes, starts));
  return result;
}

Tensor gather(const TensorType& type, const Tensor& source, const Tensor& indices, int64_t dimension) {
  Tensor result(type);
  if (type.elements() == 0) return result;
  const int64_t size = source.type().shape[dimension];
  const int64_t count = indices.type().elements();
  const int64_t inner = whole(source).strides[dimension];
  for (int64_t i = 0; i < count; ++i) {
    const auto index = static_cast<int64_t>(std::clamp(indices.at(i), 0.0, static_cast<double>(size - 1)));
    copy({type.elements() / (count * inner), inner}, source, {{size * inner, 1}, index * inner}, result,
         {{count * inner, 1}, i * inner});
  }
  return result;
}

Tensor scatter(Tensor result, const Tensor& updates, const Tensor& indices) {
  if (result.type().elements() == 0) return result;
  const int64_t inner = whole(result).strides[0];
  for (int64_t i = 0; i < indices.type().elements(); ++i) {
    const double index = indices.at(i);
    if (index < 0 || index >= static_cast<double>(result.type().shape[0])) continue;
    copy({inner}, updates, {{1}, i * inner}, result, {{1}, static_cast<int64_t>(index) * inner});
  }
  return result;
}

}  // namespace

Tensor transposed(const Tensor& tensor, const Dims& permutation) {
  return copy_of(ir::pick(tensor.type().shape, permutation), tensor, {ir::pick(whole(tensor).strides, permutation)});
}

Tensor move_data(const ir::Node& node, Operands operands) {
  const Shape& shape = node.type.shape;
  const Tensor& first = *operands[0];
  switch (node.op) {
    case ir::Op::Broadcast: return broadcast(shape, first, node.dimensions());
    case ir::Op::Reshape: return copy_of(shape, first, Window::row_major(shape));
    case ir::Op::Transpose: return transposed(first, node.dimensions());
    case ir::Op::Slice: return slice(shape, first, node.get<ir::SliceAttributes>());
    case ir::Op::Reverse: return reverse(shape, first, node.dimensions());
    case ir::Op::Pad: return pad(shape, first, *operands[1], node.get<ir::PadAttributes>());
    case ir::Op::Concatenate: return concatenate(node.type, operands, node.dimensions()[0]);
    case ir::Op::DynamicSlice: return copy_of(shape, first, dynamic_window(first, shape, operands.subspan(1)));
    case ir::Op::DynamicUpdateSlice: return dynamic_update_slice(first, *operands[1], operands.subspan(2));
    case ir::Op::Gather: return gather(node.type, first, *operands[1], node.dimensions()[0]);
    case ir::Op::Scatter: return scatter(first, *operands[1], *operands[2]);
    default: fail("evaluate: {} moves no data", ir::name_of(node.op));
  }
}

}  // namespace fusemm::eval
