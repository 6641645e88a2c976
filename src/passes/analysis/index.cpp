#include "passes/analysis/index.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "ir/layout.h"

namespace fusemm::passes {
namespace {

int64_t floor_div(int64_t value, int64_t divisor) { return value / divisor - (value % divisor < 0 ? 1 : 0); }

bool is_axis(const Digit& digit) { return digit.variable < std::ssize(plan::kAxes); }

// Merges `next` into `digit` if the two are the same digit or neighbours in one number.
bool absorb(Digit& digit, const Digit& next) {
  if (digit.variable != next.variable) return false;
  if (digit.divisor == next.divisor && digit.modulus == next.modulus) {
    digit.stride += next.stride;
    return true;
  }
  if (next.divisor != digit.divisor * digit.modulus || next.stride != digit.stride * digit.modulus) return false;
  digit.modulus *= next.modulus;
  return true;
}

std::optional<Division> divide_digits(const Index& index, int64_t divisor) {
  std::vector<Digit> high;
  std::vector<Digit> low;
  for (Digit digit : index.digits()) {
    const int64_t step = std::abs(digit.stride);
    const int64_t cut = divisor / step;
    if (step % divisor == 0) {
      digit.stride /= divisor;
      high.push_back(digit);
      continue;
    }
    if (divisor % step == 0 && digit.count() > cut && digit.modulus % cut == 0) {
      high.push_back({digit.variable, digit.divisor * cut, digit.modulus / cut, digit.extent, digit.stride / step});
      digit.modulus = cut;
    }
    low.push_back(digit);
  }
  const Index rest(index.base(), std::move(low));
  const int64_t carry = floor_div(rest.least(), divisor);
  if (carry != floor_div(rest.most(), divisor)) return std::nullopt;
  return Division{Index(carry, std::move(high)), rest - carry * divisor};
}

// Fewer dimensions mean fewer divisions that could be unknown.
View coalesced(const View& view) {
  View merged{.base = view.base};
  for (std::size_t i = 0; i < view.shape.size(); ++i) {
    if (view.shape[i] == 1) continue;
    if (!merged.shape.empty() && merged.strides.back() == view.strides[i] * view.shape[i]) {
      merged.shape.back() *= view.shape[i];
      merged.strides.back() = view.strides[i];
    } else {
      merged.shape.push_back(view.shape[i]);
      merged.strides.push_back(view.strides[i]);
    }
  }
  return merged;
}

}  // namespace

Index::Index(int64_t base, std::vector<Digit> digits) : base_(base) {
  for (Digit& digit : digits) {
    if (digit.modulus >= ceil_div(digit.extent, digit.divisor)) digit.modulus = 0;
  }
  std::ranges::sort(digits);
  for (const Digit& digit : digits) {
    if (digit.stride == 0 || digit.count() <= 1) continue;
    if (digits_.empty() || !absorb(digits_.back(), digit)) digits_.push_back(digit);
    if (digits_.back().stride == 0) digits_.pop_back();
  }
}

Index Index::unknown() {
  Index index;
  index.known_ = false;
  return index;
}

int64_t Index::least() const {
  int64_t sum = base_;
  for (const Digit& digit : digits_) sum += std::min<int64_t>(digit.stride, 0) * (digit.count() - 1);
  return sum;
}

int64_t Index::most() const { return -(*this * -1).least(); }

plan::Axes Index::axes() const { return to_access(0, DType::F32, *this).axes(); }

Point Index::blocks() const {
  const plan::Access access = to_access(0, DType::F32, *this);
  return {access.block(Batch), access.block(Row), access.block(Column)};
}

Index operator+(const Index& left, const Index& right) {
  if (!left.known_ || !right.known_) return Index::unknown();
  std::vector<Digit> digits = left.digits_;
  digits.insert(digits.end(), right.digits_.begin(), right.digits_.end());
  return {left.base_ + right.base_, std::move(digits)};
}

Index operator*(const Index& index, int64_t factor) {
  if (!index.known_) return index;
  std::vector<Digit> digits = index.digits_;
  for (Digit& digit : digits) digit.stride *= factor;
  return {index.base_ * factor, std::move(digits)};
}

Division divide(const Index& index, int64_t divisor, const Namer& namer) {
  if (index.is_known()) {
    if (auto division = divide_digits(index, divisor)) return *std::move(division);
    if (namer) {
      const int64_t floor = floor_div(index.least(), divisor) * divisor;
      return divide(namer(index - floor) + floor, divisor);
    }
  }
  return {Index::unknown(), Index::unknown()};
}

Frame frame_of(const Point& extent) {
  return {Index::variable(Batch, extent[Batch]), Index::variable(Row, extent[Row]),
          Index::variable(Column, extent[Column])};
}

Index substitute(const Index& index, const Frame& frame, const Namer& namer) {
  if (!index.is_known()) return index;
  Index sum = index.base();
  for (const Digit& digit : index.digits()) {
    Index value = divide(frame.at(digit.variable), digit.divisor, namer).quotient;
    if (digit.modulus != 0) value = divide(value, digit.modulus, namer).remainder;
    sum = sum + value * digit.stride;
  }
  return sum;
}

View View::dense(const Shape& shape) { return {shape, ir::row_major_strides(shape)}; }

Index View::offset(const Index& index, const Namer& namer) const {
  const View view = coalesced(*this);
  Index sum = base;
  int64_t inner = 1;
  for (std::size_t i = view.shape.size(); i-- > 0; inner *= view.shape[i]) {
    if (view.strides[i] == 0) continue;
    Index coordinate = divide(index, inner, namer).quotient;
    if (i > 0) coordinate = divide(coordinate, view.shape[i], namer).remainder;
    sum = sum + coordinate * view.strides[i];
  }
  return sum;
}

int64_t product_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Index project(const Shape& shape, const Dims& dimensions, const Index& index, const Namer& namer) {
  const Dims inner = ir::row_major_strides(ir::pick(shape, dimensions));
  View view{shape, Dims(shape.size(), 0)};
  for (std::size_t i = 0; i < dimensions.size(); ++i) view.strides[dimensions[i]] = inner[i];
  return view.offset(index, namer);
}

Index embed(const Shape& shape, const Dims& dimensions, const Index& index, const Namer& namer) {
  return View{ir::pick(shape, dimensions), ir::pick(ir::row_major_strides(shape), dimensions)}.offset(index, namer);
}

Index source_of(const ir::Graph& graph, NodeId view, const Index& index, const Namer& namer) {
  const ir::Node& node = graph[view];
  if (node.op == ir::Op::Reshape) return index;
  const Shape& source = graph[node.operands[0]].type.shape;
  View window{node.type.shape, ir::row_major_strides(source)};
  if (node.op == ir::Op::Slice) {
    const auto& slice = node.get<ir::SliceAttributes>();
    for (std::size_t i = 0; i < source.size(); ++i) {
      window.base += slice.start[i] * window.strides[i];
      if (window.shape[i] > 1) window.strides[i] *= slice.step[i];
    }
    return window.offset(index, namer);
  }
  const Dims& dimensions = node.dimensions();
  if (node.op == ir::Op::Broadcast) return project(node.type.shape, dimensions, index, namer);
  if (node.op == ir::Op::Transpose) return embed(source, dimensions, index, namer);
  for (const int64_t reversed : dimensions) {
    window.base += (source[reversed] - 1) * window.strides[reversed];
    window.strides[reversed] *= -1;
  }
  return window.offset(index, namer);
}

plan::Access to_access(plan::BufferId buffer, DType dtype, const Index& offset) {
  plan::Access access{buffer, dtype, offset.base()};
  for (const Digit& digit : offset.digits()) {
    if (is_axis(digit)) {
      access.terms.push_back({static_cast<Axis>(digit.variable), digit.stride, digit.divisor, digit.modulus});
    }
  }
  return access;
}

Index to_index(const plan::Access& access, const Point& extent) {
  std::vector<Digit> digits;
  digits.reserve(access.terms.size());
  for (const plan::Term& term : access.terms) {
    digits.push_back({term.axis, term.divisor, term.modulus, extent[term.axis], term.stride});
  }
  return {access.base, std::move(digits)};
}

std::array<Dims, 3> operand_dimensions(const ir::Graph& graph, const ir::Node& dot, int side) {
  const auto& attributes = dot.get<ir::DotAttributes>();
  const Dims& batch = side == 0 ? attributes.lhs_batch : attributes.rhs_batch;
  const Dims& contracting = side == 0 ? attributes.lhs_contracting : attributes.rhs_contracting;
  const int64_t rank = std::ssize(graph[dot.operands[side]].type.shape);
  // The order of the sum is ours to choose, and A's own order keeps its K in one piece.
  Dims order = ir::all_dimensions(std::ssize(contracting));
  std::ranges::sort(order, {}, [&](int64_t i) { return attributes.lhs_contracting[i]; });
  return {batch, ir::other_dimensions(rank, ir::concatenated(batch, contracting)), ir::pick(contracting, order)};
}

OperandSpace operand_space(const Shape& shape, const std::array<Dims, 3>& dimensions) {
  OperandSpace space;
  for (const Axis axis : plan::kAxes) space.extent[axis] = product_of(ir::pick(shape, dimensions[axis]));
  if (product_of(shape) == 0) return space;
  for (const Axis axis : plan::kAxes)
    space.index = space.index + embed(shape, dimensions[axis], frame_of(space.extent)[axis]);
  return space;
}

}  // namespace fusemm::passes
