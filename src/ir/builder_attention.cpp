// Of fusemm/attention.h: brings the operands into the one form that the graph's operation has.

#include <algorithm>
#include <cmath>

#include "fusemm/attention.h"
#include "ir/attention.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

class AttentionCall {
 public:
  AttentionCall(const Value& query, const Value& keys, const Value& values, const AttentionOptions& options)
      : query_(query),
        call_(format("decode_attention({}, {}, {})", to_string(query.type()), to_string(keys.type()),
                     to_string(values.type()))) {
    const bool heads_first = options.layout == CacheLayout::HND;
    if (query.rank() != 3 && query.rank() != 4) refuse("the query must be [B,H,D] or [B,T,H,D]");
    if (keys.rank() != 4 || values.rank() != 4) {
      refuse(format("the keys and the values must be {}", heads_first ? "[pages,Hkv,S,D]" : "[pages,S,Hkv,D]"));
    }
    const auto cache = [&](const Value& x) { return heads_first ? transpose(x, {0, 2, 1, 3}) : x; };
    const Shape& shape = query.shape();
    ir::AttentionOperands<Value> operands{query.rank() == 4 ? query : reshape(query, {shape[0], 1, shape[1], shape[2]}),
                                          cache(keys), cache(values)};
    add_indices(operands, options);
    add_scales(operands, options);
    attributes_ = {.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(shape.back()))),
                   .soft_cap = options.soft_cap,
                   .window = options.window};
    operands_ = operands.list(attributes_);

    const DType widest = ir::promote(query.dtype(), keys.dtype());
    result_type_ = options.result_type.value_or(ir::is_half(widest) ? widest : DType::BF16);
    std::vector<TensorType> types;
    for (const Value& operand : operands_) types.push_back(operand.type());
    if (const std::string cause = ir::attention_refusal(attributes_, types, result_type_); !cause.empty())
      refuse(cause);
  }

  Value output() const {
    return reshape(ir::emit(ir::Op::Attention, operands_, attributes_, {result_type_, {}}), query_.shape());
  }

  Value log_sum_exp() const {
    return reshape(ir::emit(ir::Op::AttentionLogSumExp, operands_, attributes_),
                   Shape(query_.shape().begin(), query_.shape().end() - 1));
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const { fail("{}: {}", call_, cause); }
  int64_t requests() const { return query_.shape()[0]; }

  Value indices(const Value& given, std::string_view role, int64_t rank) const {
    if (!ir::is_integer(given.dtype()) || given.rank() != rank || given.shape()[0] != requests()) {
      refuse(format("the {} must be integers of shape [{}{}], not {}", role, requests(), rank == 2 ? ",N" : "",
                    to_string(given.type())));
    }
    return ir::narrowed_counts(given);
  }

  void add_indices(ir::AttentionOperands<Value>& operands, const AttentionOptions& options) const {
    if (options.slots && options.page_table) refuse("a cache has either slots or a page table, not both");
    if (options.lengths) operands.lengths = indices(*options.lengths, "lengths", 1);
    if (options.slots) operands.page_table = reshape(indices(*options.slots, "slots", 1), {requests(), 1});
    if (options.page_table) operands.page_table = indices(*options.page_table, "page table", 2);
  }

  void add_scales(ir::AttentionOperands<Value>& operands, const AttentionOptions& options) const {
    const Shape full{requests(), operands.keys.shape()[2]};
    const auto add = [&](std::vector<Value>& factors, const std::optional<Value>& scale, std::string_view role) {
      if (!scale) return;
      const Shape& shape = scale->shape();
      const auto stretches = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
      if (!ir::is_float(scale->dtype()) || shape.size() > 2 ||
          !std::equal(shape.rbegin(), shape.rend(), full.rbegin(), stretches)) {
        refuse(format("the {} scale is {}, but must be a float of shape [], [{}] or [{}]", role,
                      to_string(scale->type()), full[1], join(full, ",")));
      }
      const DType dtype = ir::is_half(scale->dtype()) ? scale->dtype() : DType::F32;
      factors.push_back(broadcast_to(convert(*scale, dtype), full));
    };
    add(operands.score_factors, options.query_scale, "query");
    add(operands.score_factors, options.key_scale, "key");
    add(operands.value_factors, options.value_scale, "value");
  }

  Value query_;
  std::string call_;
  std::vector<Value> operands_;
  ir::AttentionAttributes attributes_;
  DType result_type_ = DType::BF16;
};

}  // namespace

Value decode_attention(const Value& query, const Value& keys, const Value& values, const AttentionOptions& options) {
  return AttentionCall(query, keys, values, options).output();
}

AttentionResult decode_attention_with_log_sum_exp(const Value& query, const Value& keys, const Value& values,
                                                  const AttentionOptions& options) {
  const AttentionCall call(query, keys, values, options);
  return {call.output(), call.log_sum_exp()};
}

}  // namespace fusemm
