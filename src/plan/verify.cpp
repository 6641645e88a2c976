#include "plan/verify.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <tuple>

#include "host/lanes.h"
#include "plan/features.h"
#include "plan/footprint.h"
#include "support/text.h"

namespace fusemm::plan {
namespace {

using ir::is_float;
using ir::Op;
using Kind = Value::Kind;
using Role = Buffer::Role;

void require(bool holds, std::string_view complaint) {
  if (!holds) fail("{}", complaint);
}

// Puts the place in front of any complaint.
template <class Check>
void within(std::string_view place, std::size_t index, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    fail("{} {}: {}", place, index, error.what());
  }
}

bool is_empty(const Point& extent) { return std::ranges::count(extent, 0) > 0; }

void verify_terms(const std::vector<Term>& terms, const Point& extent) {
  const Term* before = nullptr;
  for (const Term& term : terms) {
    require(term.axis <= Column && term.stride != 0 && term.divisor >= 1 && term.modulus >= 0, "a term is malformed");
    // A fragment order has the same terms for every size.
    require(extent[term.axis] != 1 || term.modulus != 0 || term.divisor != 1, "an axis of size 1 has a term");
    if (before != nullptr) {
      require(std::tie(before->axis, before->divisor) <= std::tie(term.axis, term.divisor), "terms are out of order");
      require(before->axis != term.axis || before->divisor * before->modulus != term.divisor ||
                  before->stride * before->modulus != term.stride,
              "two terms could be merged");
    }
    before = &term;
  }
}

// Whether a value of type `from` may be used as one of type `to` with no convert between them.
bool is_usable_as(DType from, DType to) { return from == to || (is_float(from) && is_float(to)); }

void verify_pointwise(const Value& value, const std::vector<Value>& values) {
  require(ir::is_pointwise(value.op), "its operation is not pointwise");
  require(std::ssize(value.operands) == ir::arity_of(value.op), "it has the wrong number of operands");
  const DType last = values[value.operands.back()].dtype;
  if (value.op == Op::Convert) return;
  if (value.op == Op::Bitcast) return require(bits_of(last) == bits_of(value.dtype), "its bitcast changes the width");
  for (std::size_t i = 0; i < value.operands.size(); ++i) {
    const DType expected = value.op == Op::Select && i == 0 ? DType::Pred : last;
    require(is_usable_as(values[value.operands[i]].dtype, expected), "its operands' types do not fit");
  }
  const bool tests = ir::is_comparison(value.op) || value.op == Op::IsFinite;
  require(is_usable_as(tests ? DType::Pred : last, value.dtype), "its type does not fit its operation");
  // Throws if the operation is not defined on the type.
  host::apply_lanes(value.op, value.dtype, last, std::array<const host::Lane*, 3>{}, {});
}

void verify_constant(const Value& value) {
  const host::Scalar rounded = host::convert(value.constant, value.dtype);
  const bool both_nan = std::isnan(host::to_double(rounded)) && std::isnan(host::to_double(value.constant));
  require(rounded == value.constant || both_nan, "its constant is not of its type");
}

void verify_types(const Matmul& matmul) {
  for (const Operand* operand : {&matmul.a, &matmul.b}) {
    const bool has_places = operand->data.dtype == DType::U4 || operand->data.dtype == DType::U8;
    require(!operand->table || (operand->table->terms.empty() && has_places && matmul.compute != DType::E4M3),
            "a table needs a single address, u4 or u8 places, and a wider type than FP8");
  }
  const DType a = matmul.a.data.dtype;
  const DType b = matmul.b.data.dtype;
  const auto is_whole = [](const Operand& operand) {
    const auto whole = [](const std::optional<Access>& access) { return !access || !is_float(access->dtype); };
    return whole(operand.data) && whole(operand.scale) && whole(operand.zero) && whole(operand.offset);
  };
  const bool whole = is_whole(matmul.a) && is_whole(matmul.b);
  bool fits = ir::is_wide_float(matmul.compute);
  if (matmul.compute == DType::S8)
    fits = a == DType::S8 && b == DType::S8 && matmul.a.is_plain() && matmul.b.is_plain();
  if (matmul.compute == DType::S32) fits = whole;
  if (matmul.compute == DType::E4M3) {
    fits = (ir::is_fp8(a) && (ir::is_fp8(b) || ir::is_int4(b))) || (ir::is_int4(a) && ir::is_fp8(b));
  }
  if (!fits)
    fail("these {} and {} operands cannot be multiplied in {}", name_of(a), name_of(b), name_of(matmul.compute));
  if (matmul.accumulator != DType::F32 && matmul.accumulator != DType::F64 &&
      (matmul.accumulator != DType::S32 || !whole)) {
    fail("these {} and {} operands cannot be summed in {}", name_of(a), name_of(b), name_of(matmul.accumulator));
  }
}

void verify_sizes(const Attention& attention) {
  require(std::min({attention.requests, attention.tokens, attention.kv_heads, attention.group, attention.qk_size,
                    attention.v_size, attention.pages, attention.page_size, attention.pages_per_request,
                    attention.packed.value_or(1)}) >= 1,
          "a size is out of range");
  require(attention.page_table || (attention.pages_per_request == 1 && attention.pages >= attention.requests),
          "its requests cannot find their pages without a table");
  require(attention.packed.has_value() == attention.query_starts.has_value(), "only packed tokens have query starts");
  require(attention.params.window >= 0 && attention.params.soft_cap >= 0, "its window or soft cap is negative");
}

void verify_types(const Attention& attention) {
  require(attention.keys.dtype == attention.values.dtype && ir::can_attend(attention.query.dtype, attention.keys.dtype),
          "the types of its query and cache do not fit");
  require(std::ranges::all_of(attention.score_factors, ir::is_half_or_single, &Access::dtype),
          "a factor is not a float of 16 or 32 bits");
  const auto fits = [](const Value& value) { return value.kind != Kind::Reduce || value.block == kEpilogueBlock; };
  require(std::ranges::all_of(attention.epilogue.values, fits) && !rearranges(attention.epilogue),
          "its epilogue does more than pointwise work and reductions of blocks");
}

// What a value is computed from, up to the nearest grid maxima.
struct Ancestry {
  bool early = false;        // An accumulator, or a reduction of a row or a block.
  bool has_block = false;    // A block reduction.
  std::optional<Axes> kept;  // The axes that those maxima keep, if there are any.
};

class StepVerifier {
 public:
  explicit StepVerifier(std::span<const Buffer> buffers) : buffers_(buffers) {}

  void operator()(const Matmul& matmul) {
    require(matmul.batch >= 1 && matmul.m >= 1 && matmul.n >= 1 && matmul.k >= 0, "a size is out of range");
    verify_types(matmul);
    within("operand", 0, [&] { operand(matmul.a, matmul.a_extent()); });
    within("operand", 1, [&] { operand(matmul.b, {matmul.batch, matmul.n, matmul.k}); });
    if (matmul.paired_b) {
      within("operand", 2, [&] { operand(*matmul.paired_b, {matmul.batch, matmul.n, matmul.k}); });
      require(are_alike(matmul.b, *matmul.paired_b), "its second b differs from b in more than buffers and bases");
    }
    accumulators_ = matmul.paired_b ? 2 : 1;
    accumulator_ = matmul.accumulator;
    if (matmul.expert_rows) expert_rows(matmul);
    if (const std::optional<RowGather>& gather = matmul.a_rows) {
      require(matmul.shares_rows() && gather->height >= 1, "it gathers rows, but has no groups or no rows to take");
      require(gather->rows.dtype == DType::S32 && (gather->rows.axes() & ~bit(Row)) == 0,
              "the rows that it gathers are not s32 over its own");
      require(!matmul.a.zero && !matmul.a.offset && !matmul.a.table, "it gathers rows that have more than scales");
      access(gather->rows, {1, matmul.m, 1}, reads);
    }
    reach_ = reach_of(matmul.epilogue);
    require(reach_ == 0 || (reach_ <= kLongestReach && matmul.n % reach_ == 0),
            "its epilogue's reach is too wide, or does not divide the columns");
    expression(matmul.epilogue, matmul.extent());
  }

  void operator()(const Map& map) {
    const bool reduces = std::ranges::count(map.body.values, Kind::Reduce, &Value::kind) > 0;
    require(map.rows >= 1 && map.columns >= (reduces ? 0 : 1), "a size is out of range");
    expression(map.body, map.extent());
  }

  void operator()(const Attention& attention) {
    verify_sizes(attention);
    verify_types(attention);
    const auto heads = [&](const Access& each, const Point& extent, int64_t count) {
      access(each, extent, reads);
      require(head_strides(each, count).has_value(), "an access lacks a stride for one of its dimensions");
    };
    const auto cache = [&](const Access& each, int64_t size) {
      access(each, attention.cache_extent(size), reads);
      require(is_aligned_cache(each, attention.kv_heads, size, buffers_[each.buffer].alignment),
              "its cache is not made of aligned, contiguous heads");
    };
    const auto indices = [&](const std::optional<Access>& each, const Point& extent) {
      require(!each || each->dtype == DType::S32, "its lengths, starts or pages are not s32");
      if (each) heads(*each, extent, 1);
    };
    heads(attention.query, attention.query_extent(), attention.heads());
    cache(attention.keys, attention.qk_size);
    cache(attention.values, attention.v_size);
    indices(attention.lengths, {attention.requests, 1, 1});
    indices(attention.starts, {attention.requests, 1, 1});
    indices(attention.page_table, {attention.requests, 1, attention.pages_per_request});
    indices(attention.query_starts, {attention.requests + 1, 1, 1});
    for (const Access& factor : attention.score_factors) heads(factor, {attention.requests, attention.kv_heads, 1}, 1);
    accumulators_ = 2;
    accumulator_ = DType::F32;
    reach_ = reach_of(attention.epilogue);
    expression(attention.epilogue, attention.result_extent());
  }

  void operator()(const TopK& top_k) {
    require(top_k.rows >= 1 && top_k.k >= 1 && top_k.k <= top_k.columns, "a size is out of range");
    access(top_k.scores, top_k.extent(), reads);
    places(top_k.indices, top_k.result_extent());
  }

  void operator()(const Sort& sort) {
    require(sort.tokens >= 1 && sort.k >= 1 && sort.experts >= 1, "a size is out of range");
    require(!ir::is_float(sort.indices.dtype), "its indices are floats");
    access(sort.indices, sort.extent(), reads);
    places(sort.tables, sort.result_extent());
  }

  std::set<BufferId> reads, writes;

 private:
  void places(const Access& result, const Point& extent) {
    require(result.dtype == DType::S32 && !collides(result, extent), "its result is not s32, each in its own element");
    access(result, extent, writes);
  }

  // Records the buffer in `touched`, unless there is no point.
  void access(const Access& access, const Point& extent, std::set<BufferId>& touched, bool is_static = true) const {
    require(access.buffer >= 0 && access.buffer < std::ssize(buffers_), "its buffer does not exist");
    verify_terms(access.terms, extent);
    if (is_empty(extent)) return;
    touched.insert(access.buffer);
    const int64_t bytes = buffers_[access.buffer].bytes;
    const auto fits = [&](OffsetRange range) {
      return range.lowest >= 0 && ir::bytes_of(access.dtype, range.highest + 1) <= bytes;
    };
    if (!is_static || fits(bounding_range(access, extent))) return;
    if (const OffsetRange range = exact_range(access, extent); !fits(range)) {
      fail("it reaches {} elements {} to {} of buffer {}, which has {} bytes", name_of(access.dtype), range.lowest,
           range.highest, access.buffer, bytes);
    }
  }

  void operand(const Operand& operand, const Point& extent) {
    for_each_part(operand, [&](const Access& part) { access(part, extent, reads); });
    require(!operand.scale || operand.offset || extent[Column] <= 1 || (operand.scale->axes() & bit(Column)) != 0,
            "a scale that is constant along K belongs in the epilogue");
  }

  void expert_rows(const Matmul& matmul) {
    const Access& counts = matmul.expert_rows->counts;
    require(counts.dtype == DType::S32 && (counts.axes() & ~bit(Batch)) == 0,
            "its counts are not s32 over the batches");
    access(counts, {matmul.batch, 1, 1}, reads);
    shares_rows_ = !matmul.expert_rows->masked;
    const auto has_batches = [](const std::optional<Access>& part) { return part && (part->axes() & bit(Batch)) != 0; };
    const Operand& a = matmul.a;
    require(
        !shares_rows_ || !(has_batches(a.data) || has_batches(a.scale) || has_batches(a.zero) || has_batches(a.offset)),
        "its groups share their rows, but operand 0 varies with the batch");
    for (const Value& value : matmul.epilogue.values) {
      require(value.kind != Kind::Reduce || value.block != 0, "it has groups and a grid maximum");
    }
    for (const Store& store : matmul.epilogue.stores) {
      require(store.axes == kAllAxes, "it has groups and a store that does not span every axis");
      require(!shares_rows_ || !has_batches(store.access),
              "its groups share their rows, but a store varies with the batch");
    }
  }

  void expression(const Expression& expression, const Point& extent) {
    extent_ = extent;
    const std::vector<Value>& values = expression.values;
    require(!expression.stores.empty(), "it stores nothing");
    for (std::size_t id = 0; id < values.size(); ++id) within("value", id, [&] { value(values, id); });
    variation_ = expression.variation();
    for (std::size_t id = 0; id < values.size(); ++id) within("value", id, [&] { trace(values[id], variation_[id]); });

    std::vector<bool> used(values.size());
    for (std::size_t i = 0; i < expression.stores.size(); ++i) {
      const Store& each = expression.stores[i];
      within("store", i, [&] { store(values, each); });
      for (const ValueId id : each.operands()) used[id] = true;
    }
    for (std::size_t id = values.size(); id-- > 0;) {
      if (!used[id]) fail("value {}: it reaches no store", id);
      for (const ValueId operand : values[id].operands) used[operand] = true;
    }
  }

  void value(const std::vector<Value>& values, std::size_t id) {
    const Value& value = values[id];
    for (const ValueId operand : value.operands)
      require(operand >= 0 && operand < id, "an operand does not come first");
    const bool is_leaf = value.kind != Kind::Load && value.kind != Kind::Pointwise && value.kind != Kind::Reduce;
    require(!is_leaf || value.operands.empty(), "its kind takes no operands");
    require(value.block == 0 || value.kind == Kind::Reduce, "only a reduction has a block");
    require((value.move.mask == 0 || value.kind == Kind::Accumulator) && (value.move.bits & ~value.move.mask) == 0,
            "only an accumulator moves, by the bits of its mask");
    switch (value.kind) {
      case Kind::Constant: return verify_constant(value);
      case Kind::Accumulator:
        require(value.dtype == accumulator_, "the step has no accumulator of its type");
        return require(value.accumulator >= 0 && value.accumulator < accumulators_,
                       "the step has no accumulator of its number");
      case Kind::Coordinate:
        return require(value.dtype == DType::S64 && value.axes <= kAllAxes && std::has_single_bit(value.axes),
                       "a coordinate is an s64 along one axis");
      case Kind::Load:
        require(value.operands.empty() || (value.operands.size() == 1 && values[value.operands[0]].dtype == DType::S64),
                "a load is moved by one s64 at most");
        return access(value.access, extent_, reads, value.operands.empty());
      case Kind::Pointwise: return verify_pointwise(value, values);
      case Kind::Reduce: return reduction(value, values);
    }
  }

  bool is_row_reduction(const Value& value) const { return !accumulator_ && value.axes == bit(Column); }

  bool divides_columns(int64_t block) const { return block > 0 && extent_[Column] % block == 0; }

  void reduction(const Value& value, const std::vector<Value>& values) const {
    require(value.operands.size() == 1 && value.axes != 0 && value.axes <= kAllAxes,
            "a reduction takes one operand and at least one axis");
    require(is_usable_as(values[value.operands[0]].dtype, value.dtype), "its type does not fit its operand");
    const bool is_sum_or_maximum = value.op == Op::Maximum || (value.op == Op::Add && value.block != 0);
    const bool is_key = value.dtype == DType::S64 && value.block == 0;
    require(is_row_reduction(value) || (is_sum_or_maximum && (value.dtype == DType::F32 || is_key)),
            "only a map's row reduction may be other than an f32 maximum, a block's f32 sum or a grid's s64 maximum");
    if (value.block != 0) {
      require(value.axes == bit(Column) && divides_columns(value.block), "its block does not divide the columns");
      require(!accumulator_ || value.block == reach_, "a matmul reduces only blocks that are as long as its reach");
    }
    // Throws if the operation cannot combine the type.
    host::fold_lanes(value.op, value.dtype, host::to_lane(host::identity_of(value.op, value.dtype)), {});
  }

  // Axes of size 1 make no difference.
  Axes significant(Axes axes) const {
    for (const Axis axis : kAxes) {
      if (extent_[axis] == 1) axes &= ~bit(axis);
    }
    return axes;
  }

  void trace(const Value& value, Axes varies) {
    Ancestry ancestry{.early = value.kind == Kind::Accumulator};
    for (const ValueId id : value.operands) {
      const Ancestry& operand = ancestries_[id];
      ancestry.early |= operand.early;
      ancestry.has_block |= operand.has_block;
      if (!operand.kept) continue;
      require(value.kind != Kind::Reduce, "it reduces what depends on a grid maximum");
      require(significant(varies) == operand.kept, "it spans other axes than its grid maximum keeps");
      ancestry.kept = operand.kept;
    }
    require(!ancestry.early || !ancestry.kept, "it uses a grid maximum with an accumulator or a row reduction");
    if (value.block != 0) {
      require(!accumulator_ || !ancestry.has_block, "a matmul's block maximum uses another");
      ancestry = {.early = true, .has_block = true};
    } else if (value.kind == Kind::Reduce) {
      ancestry = is_row_reduction(value) ? Ancestry{.early = true} : Ancestry{.kept = significant(varies)};
    }
    ancestries_.push_back(ancestry);
  }

  void shifted(const std::vector<Value>& values, const Store& store) const {
    const auto is = [&](std::optional<ValueId> id, DType dtype) {
      return id && *id >= 0 && *id < std::ssize(values) && values[*id].dtype == dtype;
    };
    require(is(store.shift, DType::S64), "its shift is not an s64");
    require(!store.mask || is(store.mask, DType::Pred), "its mask is not a pred");
    const Axes varies = variation_[*store.shift] | variation_[store.mask.value_or(*store.shift)];
    const bool reduces = std::ranges::count(values, Kind::Reduce, &Value::kind) != 0;
    require(store.axes == kAllAxes && (accumulator_ ? (varies & bit(Column)) == 0 : !reduces),
            "only a matmul's rows, or the points of a map without reductions, may be shifted");
  }

  void store(const std::vector<Value>& values, const Store& store) {
    require(store.value >= 0 && store.value < std::ssize(variation_), "its value does not exist");
    require(store.axes <= kAllAxes && (significant(variation_[store.value]) & ~store.axes) == 0,
            "its value varies along an axis that it does not span");
    const std::optional<Axes>& kept = ancestries_[store.value].kept;
    require(!kept || kept == significant(store.axes), "it spans other axes than its grid maximum keeps");
    Point extent = restricted(extent_, shares_rows_ ? store.axes & ~bit(Batch) : store.axes);
    access(store.access, extent, writes, !store.shift);
    if (const std::optional<Section>& section = store.section) {
      const int64_t size = section->end - section->begin;
      require(accumulator_ && size > 0 && size % reach_ == 0 && section->begin >= 0 && section->begin % size == 0 &&
                  section->end <= extent_[Column],
              "its section is not a matmul's aligned run of whole reaches");
      extent[Column] = size;
    }
    if (store.shift || store.mask) return shifted(values, store);
    std::optional<Access> written = store.access;
    if (store.block != 0) {
      require(divides_columns(store.block) && (store.axes & bit(Column)) != 0, "its block does not divide the columns");
      require(!accumulator_ || store.block == reach_, "its block is not the epilogue's reach");
      written = by_blocks(store.access, Column, store.block);
      require(written.has_value(), "its element changes within a block");
      extent[Column] /= store.block;
    }
    require(is_empty(extent) || !collides(*written, extent), "two points write the same element");
  }

  std::span<const Buffer> buffers_;
  std::optional<DType> accumulator_;
  int accumulators_ = 0;
  int64_t reach_ = 0;
  bool shares_rows_ = false;  // Only one batch has each row.
  Point extent_{};
  std::vector<Axes> variation_;
  std::vector<Ancestry> ancestries_;
};

void verify_buffer(const Buffer& buffer) {
  require(buffer.bytes >= 0 && buffer.index >= 0, "its size or index is negative");
  require(buffer.alignment > 0, "its alignment is not positive");
  require(buffer.role != Role::Literal || buffer.literal != nullptr, "it is a literal without a tensor");
}

// Each calls `verify_work` for the parts of one launch, in their order.

void verify_parts(const auto& work, const auto& verify_work) { verify_work(work); }

void verify_parts(const Matmul& matmul, const auto& verify_work) {
  if (matmul.prologue) {
    require(can_precede(*matmul.prologue, matmul), "its prologue cannot run in the same launch");
    verify_work(*matmul.prologue);
  }
  verify_work(matmul);
  if (matmul.combine) {
    require(can_combine(*matmul.combine, matmul), "its combine cannot run in the same launch");
    verify_work(*matmul.combine);
  }
}

void verify_parts(const Route& route, const auto& verify_work) {
  const auto is_map = [](const Route::Stage& stage) { return std::holds_alternative<Map>(stage); };
  require(!std::ranges::all_of(route.stages, is_map), "it has only maps");
  for_each_stage(route, [&]<class Stage>(const Stage& stage) {
    if constexpr (std::is_same_v<Stage, Map>) require(is_local(stage), "a map cannot run in the same launch");
    verify_work(stage);
  });
}

// Returns the buffers that the steps write, or that hold a parameter from the start.
std::set<BufferId> verify_steps(const Plan& plan, bool preparing) {
  const std::vector<Step>& steps = preparing ? plan.prepare : plan.steps;
  const Role output = preparing ? Role::Packed : Role::Result;
  std::set<BufferId> written;
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    if (plan.buffers[id].updates) written.insert(id);
  }
  const auto verify_work = [&](const auto& work) {
    StepVerifier verifier(plan.buffers);
    verifier(work);
    for (const BufferId id : verifier.reads) {
      const Role role = plan.buffers[id].role;
      if (verifier.writes.contains(id)) fail("it reads buffer {}, which it also writes", id);
      if ((role == Role::Temporary || role == Role::Result) && !written.contains(id)) {
        fail("it reads buffer {}, which no earlier step writes", id);
      }
    }
    for (const BufferId id : verifier.writes) {
      const Role role = plan.buffers[id].role;
      if (role != Role::Temporary && role != output) fail("it may not write buffer {}", id);
      written.insert(id);
    }
  };
  const auto verify_step = [&](const Step& step) {
    std::visit([&](const auto& work) { verify_parts(work, verify_work); }, step.work);
  };
  for (std::size_t i = 0; i < steps.size(); ++i) {
    within(preparing ? "invalid plan: prepare step" : "invalid plan: step", i, [&] { verify_step(steps[i]); });
  }
  return written;
}

}  // namespace

bool is_valid(const Matmul& matmul, std::span<const Buffer> buffers) {
  try {
    StepVerifier{buffers}(matmul);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void verify(const Plan& plan) {
  for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
    within("invalid plan: buffer", id, [&] { verify_buffer(plan.buffers[id]); });
  }
  verify_steps(plan, true);
  const std::set<BufferId> written = verify_steps(plan, false);
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.role == Role::Result && buffer.bytes > 0 && !written.contains(id)) {
      fail("invalid plan: no step writes result {}", buffer.index);
    }
  }
}

}  // namespace fusemm::plan
