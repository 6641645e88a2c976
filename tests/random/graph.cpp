#include <algorithm>

#include "ir/graph.h"
#include "ir/layout.h"
#include "passes/analysis/numbers.h"
#include "tests/random/generators.h"
#include "tests/support/seeds.h"

namespace fusemm::test {
namespace {

using ir::Dims;
using ir::NodeId;
using ir::Op;
using enum DType;

constexpr int64_t kMaxElements = 20000;

class Generator : Dice {
 public:
  explicit Generator(std::uint64_t seed) : Dice(seed) {}

  ir::Graph run() {
    pool_.push_back(source({any_type(), any_shape()}));
    for (int64_t count = 2 + below(12); count > 0; --count) {
      const NodeId next = grow(one_in(4) ? pick(pool_) : pool_.back());
      if (type(next).elements() <= kMaxElements) pool_.push_back(next);
    }
    for (NodeId result = pool_.back(); graph_.results().empty() || one_in(2); result = pick(pool_)) {
      graph_.add_result(result, any_layout(type(result).shape));
    }
    return std::move(graph_);
  }

 private:
  Dims shuffled(Dims items) {
    for (int64_t i = std::ssize(items); i > 1; --i) std::swap(items[i - 1], items[below(i)]);
    return items;
  }
  Dims some_of(Dims items) {
    std::erase_if(items, [&](int64_t) { return one_in(2); });
    return items;
  }

  TensorType type(NodeId id) const { return graph_[id].type; }
  int64_t rank(NodeId id) const { return std::ssize(graph_[id].type.shape); }
  DType any_type() {
    std::vector<DType> types{F32, F32, BF16, E4M3};  // The commonest come up more often.
    for (const ir::TypeInfo& type : ir::kTypes) {
      if (type.dtype != Pred) types.push_back(type.dtype);
    }
    return pick(types);
  }
  int64_t any_size() { return one_in(80) ? 0 : pick<int64_t>({1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 32}); }

  Shape any_shape() {
    Shape shape(pick<int>({0, 1, 2, 2, 2, 2, 3, 3}));
    for (int64_t& size : shape) size = any_size();
    return shape;
  }

  Layout any_layout(Shape shape) {
    if (!one_in(4)) return {};
    for (int64_t& size : shape) size += below(2);
    return {ir::dense_strides(shape, shuffled(ir::all_dimensions(std::ssize(shape))))};
  }

  NodeId add(Op op, std::vector<NodeId> operands, TensorType declared = {}, ir::Attributes attributes = {}) {
    return ir::add_inferred(graph_, {op, std::move(declared), std::move(operands), std::move(attributes)});
  }
  NodeId convert(NodeId x, DType dtype) { return type(x).dtype == dtype ? x : add(Op::Convert, {x}, {dtype}); }
  NodeId reshape(NodeId x, Shape shape) { return add(Op::Reshape, {x}, {.shape = std::move(shape)}); }
  NodeId broadcast(NodeId x, Shape shape, Dims dimensions) {
    return add(Op::Broadcast, {x}, {.shape = std::move(shape)}, ir::DimensionAttributes{std::move(dimensions)});
  }
  NodeId filled(const TensorType& like, double value) {
    return broadcast(graph_.add(passes::scalar_constant(like.dtype, value)), like.shape, {});
  }
  // Arithmetic is mostly done in a type that is wide enough for it.
  NodeId widened(NodeId x) {
    return bits_of(type(x).dtype) > 8 || one_in(8) ? x : convert(x, pick<DType>({F32, F32, BF16, F16}));
  }

  NodeId source(const TensorType& wanted) {
    if (one_in(12)) {
      return add(Op::Constant, {}, {},
                 ir::ConstantAttributes{std::make_shared<Tensor>(Tensor::random(wanted, draw()))});
    }
    if (one_in(16) && !wanted.shape.empty()) {
      return convert(add(Op::Iota, {}, {S32, wanted.shape}, ir::DimensionAttributes{{below(std::ssize(wanted.shape))}}),
                     wanted.dtype);
    }
    const int index = static_cast<int>(graph_.parameters().size());
    return add(Op::Parameter, {}, wanted, ir::ParameterAttributes{index, any_layout(wanted.shape)});
  }

  // An old value if one fits, so that paths meet again.
  NodeId something(const TensorType& wanted) {
    for (int tries = 0; tries < 4; ++tries) {
      const NodeId old = pick(pool_);
      if (type(old).elements() == wanted.elements()) return convert(reshape(old, wanted.shape), wanted.dtype);
    }
    return source(wanted);
  }

  // A scalar, a vector, or blocks of which the last may be partial.
  NodeId repeated(const TensorType& wanted) {
    Shape counts, both, whole;
    Dims places;
    for (const int64_t size : wanted.shape) {
      const int64_t block = pick<int64_t>({1, 2, 4, std::max<int64_t>(size, 1), std::max<int64_t>(size, 1)});
      places.push_back(std::ssize(both));
      both.push_back(counts.emplace_back(ceil_div(size, block)));
      both.push_back(block);
      whole.push_back(counts.back() * block);
    }
    const NodeId spread = reshape(broadcast(something({wanted.dtype, counts}), both, places), whole);
    return add(Op::Slice, {spread}, {},
               ir::SliceAttributes{Dims(whole.size(), 0), wanted.shape, Dims(whole.size(), 1)});
  }

  NodeId arithmetic(NodeId x, Op op, NodeId y) {
    if (op == Op::Divide) return add(op, {x, add(Op::Add, {add(Op::Abs, {y}), filled(type(y), 1)})});
    return one_in(3) ? add(op, {y, x}) : add(op, {x, y});
  }

  NodeId gather(NodeId x, NodeId indices, int64_t along) {
    return add(Op::Gather, {x, indices}, {}, ir::DimensionAttributes{{along}});
  }

  NodeId dequantize(NodeId x) {
    const bool may_be_places = graph_[x].op == Op::Parameter && ir::is_integer(type(x).dtype);
    if (may_be_places && one_in(4)) x = gather(source({pick({F32, BF16}), {pick<int64_t>({16, 16, 5})}}), x, 0);
    x = widened(x);
    for (int64_t count = below(4); count > 0; --count) {
      const Op op = pick<Op>({Op::Multiply, Op::Multiply, Op::Multiply, Op::Divide, Op::Subtract, Op::Add});
      x = arithmetic(x, op, one_in(5) ? filled(type(x), pick<double>({1, 3, 8})) : repeated(type(x)));
      if (one_in(8)) x = convert(x, pick<DType>({F32, BF16}));
    }
    return x;
  }

  // Two nibbles of each byte, interleaved or in halves, along the last dimension.
  NodeId unpacked(const Shape& shape) {
    TensorType bytes{pick<DType>({U8, U8, S8}), shape};
    bytes.shape.back() /= 2;
    const NodeId word = source(bytes);
    const NodeId four = filled(bytes, 4);
    const Op shift = pick<Op>({Op::ShiftRightLogical, Op::ShiftRightArithmetic});
    const NodeId low = shift == Op::ShiftRightLogical || one_in(4)
                           ? add(Op::And, {word, filled(bytes, 15)})
                           : add(shift, {add(Op::ShiftLeft, {word, four}), four});
    std::vector<NodeId> halves{low, add(shift, {word, four})};
    if (one_in(3)) std::swap(halves[0], halves[1]);
    if (one_in(2)) bytes.shape.push_back(1);
    for (NodeId& half : halves) half = reshape(half, bytes.shape);
    return reshape(add(Op::Concatenate, halves, {}, ir::DimensionAttributes{{std::ssize(bytes.shape) - 1}}), shape);
  }

  NodeId dot_of(NodeId x) {
    ir::DotAttributes dot{.precision = pick<Precision>({Precision::Fast, Precision::Precise, Precision::Highest})};
    for (const int64_t i : shuffled(ir::all_dimensions(rank(x)))) {
      if (dot.lhs_contracting.empty() ? !one_in(8) : one_in(6)) {
        dot.lhs_contracting.push_back(i);
      } else if (one_in(5)) {
        dot.lhs_batch.push_back(i);
      }
    }
    Shape sizes = ir::pick(type(x).shape, ir::concatenated(dot.lhs_batch, dot.lhs_contracting));
    for (int count = pick<int>({0, 1, 1, 1, 2}); count > 0 && sizes.size() < 4; --count) sizes.push_back(any_size());
    const Dims places = shuffled(ir::all_dimensions(std::ssize(sizes)));
    const auto batch_end = places.begin() + std::ssize(dot.lhs_batch);
    dot.rhs_batch.assign(places.begin(), batch_end);
    dot.rhs_contracting.assign(batch_end, batch_end + std::ssize(dot.lhs_contracting));
    const Shape shape = ir::pick(sizes, ir::inverse_permutation(places));
    const bool unpacks = !shape.empty() && shape.back() % 2 == 0 && one_in(5);
    NodeId y = unpacks ? unpacked(shape) : something({any_type(), shape});
    if (one_in(2)) x = dequantize(x);
    if (!one_in(3)) y = dequantize(y);
    const bool is_whole = !ir::is_float(type(x).dtype) && !ir::is_float(type(y).dtype) && !one_in(3);
    const DType dtype = is_whole ? pick<DType>({S32, S32, S32, S8, S64}) : pick<DType>({F32, F32, F32, BF16, F64});
    if (one_in(2)) return add(Op::Dot, {x, y}, {dtype}, dot);
    std::swap(dot.lhs_batch, dot.rhs_batch);
    std::swap(dot.lhs_contracting, dot.rhs_contracting);
    return add(Op::Dot, {y, x}, {dtype}, dot);
  }

  NodeId reduction(NodeId x) {
    x = widened(x);
    const Op op = pick<Op>({Op::Maximum, Op::Maximum, Op::Minimum, Op::Add});
    const Dims all = ir::all_dimensions(rank(x));
    const Dims reduced = one_in(2) && !all.empty() ? Dims{all.back()} : shuffled(one_in(3) ? all : some_of(all));
    const DType dtype = type(x).dtype;
    const NodeId initial =
        one_in(4) ? something({dtype, {}}) : graph_.add(passes::scalar_constant(dtype, host::identity_of(op, dtype)));
    const NodeId total =
        add(Op::Reduce, {one_in(2) ? add(Op::Abs, {x}) : x, initial}, {}, ir::ReduceAttributes{reduced, op});
    if (one_in(2)) return total;
    pool_.push_back(total);
    const NodeId spread = broadcast(total, type(x).shape, ir::other_dimensions(rank(x), reduced));
    return arithmetic(x, pick<Op>({Op::Subtract, Op::Multiply, Op::Maximum}), spread);
  }

  // A norm over rows of three blocks, then a reduction of those blocks.
  NodeId blockwise(NodeId x) {
    const int64_t rows = type(x).elements() % 48 == 0 ? type(x).elements() / 48 : 2;
    x = something({F32, {rows, 48}});
    const NodeId sum = add(Op::Reduce, {x, filled({F32}, 0)}, {}, ir::ReduceAttributes{{1}, Op::Add});
    pool_.push_back(arithmetic(x, Op::Divide, broadcast(sum, {rows, 48}, {0})));
    return reduction(reshape(
        one_in(4) ? add(Op::Reverse, {pool_.back()}, {}, ir::DimensionAttributes{{1}}) : pool_.back(), {rows, 3, 16}));
  }

  // One of two alternating runs of the last dimension.
  NodeId half_of(NodeId x, int64_t run, int64_t half) {
    Shape shape = type(x).shape;
    const int64_t length = shape.back();
    const Shape runs{type(x).elements() / (2 * run), 2, run};
    ir::SliceAttributes window{{0, half, 0}, {runs[0], half + 1, run}, {1, 1, 1}};
    shape.back() /= 2;
    if ((run != 1 && 2 * run != length) || one_in(3))
      return reshape(add(Op::Slice, {reshape(x, runs)}, {}, window), shape);
    window = {Dims(shape.size(), 0), type(x).shape, Dims(shape.size(), 1)};
    window.start.back() = half * run;
    (run == 1 ? window.step.back() : window.limit.back()) = run == 1 ? 2 : (half + 1) * run;
    return add(Op::Slice, {x}, {}, window);
  }

  // x[..., K] times a weight [N, K], on either side of the matmul.
  NodeId layer(NodeId x, NodeId weight, bool is_flipped) {
    const Dims contracting{rank(x) - 1};
    if (!is_flipped) return add(Op::Dot, {x, weight}, {F32}, ir::DotAttributes{{}, contracting, {}, {1}});
    Dims order = ir::all_dimensions(rank(x));
    std::ranges::rotate(order, order.begin() + 1);
    const NodeId flipped = add(Op::Dot, {weight, x}, {F32}, ir::DotAttributes{{}, {1}, {}, contracting});
    return add(Op::Transpose, {flipped}, {}, ir::DimensionAttributes{order});
  }

  // Gate and up from one weight or from two, with enough columns for blocks of 128 now and then.
  NodeId gated(NodeId x) {
    if (rank(x) == 0 || type(x).elements() == 0 || type(x).elements() > 64) x = source({any_type(), {1 + below(3), 8}});
    if (one_in(2)) x = dequantize(x);
    const int64_t width = pick<int64_t>({1, 4, 6, 16, 128, 128, 256});
    const bool is_flipped = one_in(4);
    const bool is_one_weight = !one_in(3);
    const TensorType codes{any_type(), {is_one_weight ? 2 * width : width, type(x).shape.back()}};
    const auto projection = [&](bool is_scaled) {
      const NodeId y = layer(x, is_scaled ? dequantize(source(codes)) : source(codes), is_flipped);
      return one_in(2) ? y : arithmetic(y, pick<Op>({Op::Add, Op::Multiply}), repeated(type(y)));
    };
    const bool is_scaled = one_in(2);
    const NodeId first = projection(is_scaled);
    if (one_in(8)) pool_.push_back(first);
    const int64_t run = pick<int64_t>({width, width, 1, width % 2 == 0 ? 2 : 1});
    const int64_t gate_half = below(2);
    const NodeId gate = is_one_weight ? half_of(first, run, gate_half) : first;
    const NodeId up = is_one_weight ? half_of(first, run, 1 - gate_half) : projection(is_scaled);
    if (one_in(4)) pool_.push_back(up);
    const NodeId y = arithmetic(add(Op::Tanh, {gate}), pick<Op>({Op::Multiply, Op::Multiply, Op::Subtract}), up);
    return width % 128 == 0 && !one_in(4) ? requantized(y) : y;
  }

  // One or two matmuls with the same counts, any of which may be negative or too many.
  NodeId grouped(NodeId x) {
    const bool is_masked = one_in(3);
    const int64_t rank_wanted = is_masked ? 3 : 2;
    if (rank(x) != rank_wanted) x = something({any_type(), is_masked ? Shape{3, any_size(), 8} : Shape{any_size(), 8}});
    const int64_t groups = is_masked ? type(x).shape[0] : 1 + below(4);
    const NodeId counts = convert(something({S4, {groups}}), S32);
    const Dims places = shuffled({0, 1, 2});
    const Shape weight =
        ir::pick({groups, pick<int64_t>({2, 6, 256}), type(x).shape.back()}, ir::inverse_permutation(places));
    const ir::DotAttributes dot{.lhs_batch = is_masked ? Dims{0} : Dims{},
                                .lhs_contracting = {rank_wanted - 1},
                                .rhs_batch = {places[0]},
                                .rhs_contracting = {places[2]},
                                .grouped = is_masked ? ir::Grouped::Masked : ir::Grouped::Contiguous};
    if (one_in(2)) x = dequantize(x);
    const DType codes = any_type();
    const auto project = [&](bool is_scaled) {
      const NodeId w = source({codes, weight});
      return add(Op::Dot, {x, is_scaled ? dequantize(w) : w, counts}, {F32}, dot);
    };
    NodeId y = project(one_in(2));
    const Shape shape = type(y).shape;
    if (!is_masked && one_in(2)) {
      const NodeId owners = add(Op::RowGroups, {counts}, {S32, {shape[0]}});
      y = arithmetic(y, Op::Add,
                     add(Op::Gather, {source({F32, {groups, shape[1]}}), owners}, {}, ir::DimensionAttributes{{0}}));
    }
    if (type(y).elements() == 0 || one_in(3)) return y;
    y = one_in(2) ? arithmetic(y, Op::Multiply, project(false))
                  : arithmetic(half_of(y, shape.back() / 2, 0), Op::Multiply, half_of(y, shape.back() / 2, 1));
    return type(y).shape.back() % 128 == 0 ? requantized(y) : y;
  }

  NodeId requantized(NodeId x) {
    const Shape blocks{type(x).elements() / type(x).shape.back(), type(x).shape.back() / 128, 128};
    const NodeId y = reshape(x, blocks);
    if (one_in(3)) return reduction(one_in(2) ? y : reduction(y));
    const NodeId top =
        add(Op::Reduce, {add(Op::Abs, {y}), filled({F32}, 0)}, {}, ir::ReduceAttributes{{2}, Op::Maximum});
    pool_.push_back(add(Op::Add, {top, filled(type(top), 0.125)}));
    return reshape(convert(add(Op::Divide, {y, broadcast(pool_.back(), blocks, {0, 1})}), E4M3), type(x).shape);
  }

  NodeId regrouped(NodeId x) {
    Shape shape;
    int64_t rest = type(x).elements();
    if (rank(x) > 1 && rest > 0 && one_in(2)) rest /= shape.emplace_back(type(x).shape[0]);
    for (int tries = 0; tries < 3 && shape.size() < 3; ++tries) {
      if (const int64_t size = 1 + below(6); rest % size == 0) rest /= shape.emplace_back(size);
    }
    shape.push_back(rest);
    return reshape(x, shape);
  }

  NodeId windowed(NodeId x) {
    const TensorType whole = type(x);
    ir::SliceAttributes slice;
    ir::PadAttributes pad;
    TensorType window{whole.dtype};
    std::vector<NodeId> starts;
    const Op op = pick<Op>({Op::Slice, Op::Slice, Op::Pad, Op::DynamicSlice, Op::DynamicUpdateSlice});
    for (const int64_t size : whole.shape) {
      slice.start.push_back(one_in(2) ? 0 : below(size / 2 + 1));
      slice.limit.push_back(one_in(2) ? size : size - below(size / 3 + 1));
      slice.step.push_back(pick<int64_t>({1, 1, 1, 2, 3}));
      pad.low.push_back(below(3) - (size > 1 ? 1 : 0));
      pad.high.push_back(below(3) - (size > 1 ? 1 : 0));
      pad.interior.push_back(pick<int64_t>({0, 0, 0, 1, 2}));
      window.shape.push_back(slice.limit.back() - slice.start.back());
      if (op >= Op::DynamicSlice) starts.push_back(source({pick<DType>({S4, S4, U4, S32}), {}}));
    }
    if (op == Op::Slice) return add(op, {x}, {}, slice);
    if (op == Op::Pad) return add(op, {x, one_in(2) ? filled({whole.dtype}, 0) : something({whole.dtype})}, {}, pad);
    if (op == Op::DynamicUpdateSlice) starts.insert(starts.begin(), something(window));
    starts.insert(starts.begin(), x);
    return add(op, starts, window);
  }

  NodeId moved(NodeId x) {
    const Dims all = ir::all_dimensions(rank(x));
    if (one_in(3)) return regrouped(x);
    if (one_in(3)) return add(Op::Transpose, {x}, {}, ir::DimensionAttributes{shuffled(all)});
    if (one_in(8)) return add(Op::Reverse, {x}, {}, ir::DimensionAttributes{some_of(all)});
    if (all.empty() || (one_in(6) && all.size() < 4)) {
      Dims places = shuffled(ir::all_dimensions(rank(x) + 1));
      const Shape shape = ir::pick(ir::concatenated(type(x).shape, {any_size()}), ir::inverse_permutation(places));
      places.pop_back();
      return broadcast(x, shape, places);
    }
    if (!one_in(4)) return windowed(x);
    const int64_t along = pick(all);
    std::vector<NodeId> pieces{x};
    for (TensorType piece = type(x); pieces.size() < 2 || one_in(3); piece.shape[along] = any_size()) {
      pieces.push_back(something(piece));
    }
    return add(Op::Concatenate, pieces, {}, ir::DimensionAttributes{{along}});
  }

  // The scores are exact, so that the choice is certain.
  NodeId ranked(int64_t rows, int64_t k) {
    const NodeId scores = source({pick({F32, BF16, E4M3, S4, S32}), {rows, k + any_size()}});
    return pool_.emplace_back(add(Op::TopK, {scores}, {S32, {rows, k}}));
  }

  // Any of them may be out of range.
  NodeId any_indices() {
    if (one_in(2)) return source({pick({S4, U4, S32, S64}), one_in(2) ? Shape{any_size()} : Shape(below(3), 2)});
    const int64_t rows = 1 + below(6), k = 1 + below(3);
    const NodeId chosen = one_in(3) ? source({pick({S4, S32}), {rows, k}}) : ranked(rows, k);
    if (one_in(2)) return chosen;
    return pool_.emplace_back(add(Op::Route, {chosen}, {S32, {1 + below(8) + ir::kRouteTables * rows * k}}));
  }

  // The scattered rows' indices differ, as either of two equal ones may win.
  NodeId indexed(NodeId x) {
    if (rank(x) == 0 || type(x).elements() == 0) return x;
    if (!one_in(3)) {
      const NodeId indices = any_indices();
      return gather(x, indices, below(rank(x)));
    }
    TensorType rows = type(x);
    const TensorType list{S32, {rows.shape[0] = any_size()}};
    NodeId indices = add(Op::Iota, {}, list, ir::DimensionAttributes{{0}});
    indices = add(Op::Multiply, {indices, filled(list, pick<double>({1, 2, -1}))});
    indices = add(Op::Add, {indices, broadcast(convert(source({S4, {}}), S32), list.shape, {})});
    return add(Op::Scatter, {x, something(rows), indices});
  }

  NodeId pointwise(NodeId x) {
    if (one_in(4)) {
      const NodeId bounded = add(Op::Minimum, {filled(type(x), 100), add(Op::Maximum, {filled(type(x), -100), x})});
      return convert(bounded, any_type());
    }
    x = widened(x);
    if (one_in(4)) return add(pick<Op>({Op::Abs, Op::Negate, ir::is_float(type(x).dtype) ? Op::Tanh : Op::Not}), {x});
    const NodeId y = one_in(2) ? something(type(x)) : repeated(type(x));
    if (one_in(6)) return add(Op::Select, {add(Op::Less, {x, y}), x, something(type(x))});
    return arithmetic(x, pick<Op>({Op::Add, Op::Subtract, Op::Multiply, Op::Multiply, Op::Divide, Op::Maximum}), y);
  }

  NodeId grow(NodeId x) {
    if (one_in(16)) return grouped(x);
    if (rank(x) > 4) return regrouped(x);
    if (one_in(30)) return blockwise(x);
    if (one_in(20)) return gated(x);
    if (one_in(10)) return indexed(x);
    const auto way =
        pick<NodeId (Generator::*)(NodeId)>({&Generator::dot_of, &Generator::reduction, &Generator::moved,
                                             &Generator::moved, &Generator::pointwise, &Generator::pointwise});
    return (this->*way)(x);
  }

  ir::Graph graph_;
  std::vector<NodeId> pool_;
};

}  // namespace

ir::Graph random_graph(std::uint64_t seed) { return Generator(seed).run(); }

}  // namespace fusemm::test
