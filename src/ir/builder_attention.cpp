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
    check_query(options);
    if (keys.rank() != 4 || values.rank() != 4) {
      refuse(format("the keys and the values must be {}", heads_first ? "[pages,Hkv,S,D]" : "[pages,S,Hkv,D]"));
    }
    const auto cache = [&](const Value& x) { return heads_first ? transpose(x, {0, 2, 1, 3}) : x; };
    Shape shape = query.shape();
    if (query.rank() == 3) shape.insert(shape.begin() + (options.query_starts ? 0 : 1), 1);
    requests_ = options.query_starts ? options.query_starts->shape()[0] - 1 : shape[0];
    ir::AttentionOperands<Value> operands{reshape(query, shape), cache(keys), cache(values)};
    add_indices(operands, options);
    add_scales(operands, options);
    attributes_ = {.params = {.scale = options.scale.value_or(1 / std::sqrt(std::max<double>(shape.back(), 1))),
                              .soft_cap = options.soft_cap,
                              .window = options.window,
                              .is_ring = options.ring},
                   .packed_tokens = options.max_tokens};
    operands_ = operands.list(attributes_);

    const DType widest = ir::promote(query.dtype(), keys.dtype());
    result_type_ = options.result_type.value_or(ir::is_half(widest) ? widest : DType::BF16);
    std::vector<TensorType> types;
    for (const Value& operand : operands_) types.push_back(operand.type());
    if (const std::string cause = ir::attention_refusal(attributes_, types, result_type_); !cause.empty())
      refuse(cause);
    if (options.sinks) add_sinks(*options.sinks, shape[2]);
  }

  Value output() const {
    Shape shape = query_.shape();
    shape.back() = operands_[2].shape().back();
    const DType dtype = sinks_ ? DType::F32 : result_type_;
    const Value output = reshape(ir::emit(ir::Op::Attention, operands_, attributes_, {dtype, {}}), shape);
    if (!sinks_) return output;
    shape.back() = 1;
    return convert(output * reshape(logistic(lead_over_sinks()), shape), result_type_);
  }

  Value log_sum_exp() const {
    if (!sinks_) return over_keys();
    return maximum(over_keys(), *sinks_) + log1p(exp(-abs(lead_over_sinks())));
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const { fail("{}: {}", call_, cause); }

  Value over_keys() const {
    return reshape(ir::emit(ir::Op::AttentionLogSumExp, operands_, attributes_),
                   Shape(query_.shape().begin(), query_.shape().end() - 1));
  }

  /// A sink of -inf must not give NaN where there are no keys.
  Value lead_over_sinks() const { return over_keys() - maximum(*sinks_, -ir::largest(DType::F32)); }

  void check_query(const AttentionOptions& options) const {
    const std::optional<Value>& starts = options.query_starts;
    if (!starts) {
      if (options.max_tokens != 0) refuse("max_tokens is only for a query with query starts");
      if (query_.rank() != 3 && query_.rank() != 4) refuse("the query must be [B,H,D] or [B,T,H,D]");
      return;
    }
    if (!ir::is_integer(starts->dtype()) || starts->rank() != 1 || starts->shape()[0] == 0) {
      refuse(format("the query starts must be integers of shape [B+1], not {}", to_string(starts->type())));
    }
    if (query_.rank() != 3) refuse("with query starts, the query must be [N,H,D]");
    if (options.max_tokens < 1)
      refuse(format("with query starts, max_tokens must be at least 1, not {}", options.max_tokens));
  }

  void add_sinks(const Value& sinks, int64_t heads) {
    if (!ir::is_float(sinks.dtype()) || sinks.shape() != Shape{heads}) {
      refuse(format("the sinks are {}, but must be floats of shape [{}]", to_string(sinks.type()), heads));
    }
    sinks_ = convert(sinks, DType::F32);
  }

  Value indices(const Value& given, std::string_view role, int64_t rank) const {
    if (!ir::is_integer(given.dtype()) || given.rank() != rank || given.shape()[0] != requests_) {
      refuse(format("the {} must be integers of shape [{}{}], not {}", role, requests_, rank == 2 ? ",N" : "",
                    to_string(given.type())));
    }
    return ir::narrowed_counts(given);
  }

  void add_indices(ir::AttentionOperands<Value>& operands, const AttentionOptions& options) const {
    if (options.slots && options.page_table) refuse("a cache has either slots or a page table, not both");
    if (options.lengths) operands.lengths = indices(*options.lengths, "lengths", 1);
    if (options.starts) operands.starts = indices(*options.starts, "starts", 1);
    if (options.query_starts) operands.query_starts = ir::narrowed_counts(*options.query_starts);
    if (options.slots) operands.page_table = reshape(indices(*options.slots, "slots", 1), {requests_, 1});
    if (options.page_table) operands.page_table = indices(*options.page_table, "page table", 2);
  }

  void add_scales(ir::AttentionOperands<Value>& operands, const AttentionOptions& options) const {
    const auto add = [&](std::vector<Value>& factors, const std::optional<Value>& scale, std::string_view role) {
      if (!scale) return;
      const Shape full{&factors == &operands.score_factors ? requests_ : operands.query.shape()[0],
                       operands.keys.shape()[2]};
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
  int64_t requests_ = 0;
  std::vector<Value> operands_;
  std::optional<Value> sinks_;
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
