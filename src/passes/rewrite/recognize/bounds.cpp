#include "passes/rewrite/recognize/bounds.h"

#include <utility>

namespace fusemm::passes {
namespace {

using ir::Op;

// An integer for each request. One that the graph has keeps its type, so that it is read in place. Arithmetic is in
// s64.
class Bounds {
 public:
  Bounds(Emitter& out, const Spelling& spelling, const Roles& roles)
      : window(spelling.span.window),
        out_(out),
        request_(roles.request),
        type_{DType::S64, {count_of(roles.request)}},
        capacity_(spelling.extent[kKey]) {
    for (const Affine& end : spelling.span.ends)
      tighten(lengths, Op::Minimum, emit(end.plus(count_of(roles.token) - 1)));
    for (const Affine& start : spelling.span.starts) tighten(starts, Op::Maximum, emit(start));
  }

  std::optional<NodeId> lengths, starts;
  int64_t window = 0;

  // The operation has no keys below position 0, so this moves them by whole turns to where the ring is full.
  void fill_ring() {
    const NodeId full = out_.apply(Op::Add, out_.apply(Op::Remainder, wide(*lengths), capacity_), 2 * capacity_);
    if (starts) starts = out_.add(Op::Add, {wide(*starts), out_.add(Op::Subtract, {full, wide(*lengths)})});
    lengths = full;
  }

  // Lets a request without keys see its whole cache, and says which have some.
  NodeId open_empty_requests(bool is_ring) {
    const NodeId zero = out_.filled(type_, int64_t{0}), all = out_.filled(type_, capacity_);
    const NodeId end = wide(lengths.value_or(all));
    if (window != 0) tighten(starts, Op::Maximum, out_.apply(Op::Subtract, end, std::exchange(window, 0)));
    const NodeId first = starts ? out_.add(Op::Maximum, {wide(*starts), zero}) : zero;
    const NodeId has_keys = out_.add(Op::Less, {first, is_ring ? end : out_.add(Op::Minimum, {end, all})});
    if (lengths) lengths = out_.add(Op::Select, {has_keys, end, all});
    if (starts) starts = out_.add(Op::Select, {has_keys, first, zero});
    return has_keys;
  }

 private:
  NodeId wide(NodeId x) { return out_.convert(x, DType::S64); }
  void tighten(std::optional<NodeId>& bound, Op op, NodeId other) {
    bound = bound ? out_.add(op, {wide(*bound), wide(other)}) : other;
  }

  // At each request's first token.
  NodeId emit(const Affine& bound) {
    const auto& terms = bound.terms;
    const Index fixed = substitute(bound.fixed, frame_over(request_));
    if (fixed == 0 && terms.size() == 1 && terms.begin()->second == 1) {
      return out_.view(terms.begin()->first, request_, type_.shape);
    }
    out_.has_failed |= !fixed.is_known();
    const bool is_small = fixed.least() >= INT32_MIN && fixed.most() <= INT32_MAX;
    Tensor numbers({terms.empty() && is_small ? DType::S32 : DType::S64, type_.shape});
    const plan::Access access = to_access(0, DType::S64, fixed);
    for (int64_t i = 0; i < type_.elements(); ++i) numbers.set(i, static_cast<double>(access.offset({i, 0, 0})));
    NodeId sum =
        out_.add(Op::Constant, {}, numbers.type(), ir::ConstantAttributes{std::make_shared<const Tensor>(numbers)});
    for (const auto& [place, times] : terms) {
      sum = out_.add(Op::Add, {sum, out_.apply(Op::Multiply, wide(out_.view(place, request_, type_.shape)), times)});
    }
    return sum;
  }

  Emitter& out_;
  const Digits& request_;
  TensorType type_;
  int64_t capacity_;
};

}  // namespace

void add_bounds(Emitter& out, const Spelling& spelling, const Roles& roles, ir::AttentionOperands<NodeId>& operands,
                ir::AttentionParams& params) {
  const Span& span = spelling.span;
  Bounds bounds(out, spelling, roles);
  if (span.may_be_negative) bounds.fill_ring();

  // A finite mask that hides every key makes all scores equal, where -inf makes them NaN. So such a request sees its
  // whole cache, with scores of 0. That cannot be said of a single token among several. A sink takes all the weight.
  if (spelling.mask.is_finite && span.may_be_empty && !spelling.sink) {
    out.has_failed |= spelling.mask.predicates != 1 || !spelling.mask.of_lines.empty() || !roles.token.empty();
    const NodeId factor = out.convert(bounds.open_empty_requests(span.is_ring), DType::F32);
    const TensorType type{DType::F32, {count_of(roles.request), count_of(roles.kv_head)}};
    operands.score_factors.push_back(out.add(Op::Broadcast, {factor}, type, ir::DimensionAttributes{{0}}));
  }
  if (bounds.lengths) operands.lengths = out.as_s32(*bounds.lengths);
  if (bounds.starts) operands.starts = out.as_s32(*bounds.starts);
  params.window = bounds.window;
  params.is_ring = span.is_ring;
}

}  // namespace fusemm::passes
