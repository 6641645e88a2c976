#include "tests/int4/constants.h"

#include <functional>

#include "fusemm/fusemm.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::test {
namespace {

using enum DType;

constexpr int64_t kTokens = 3, kRows = 256, kDepth = 256, kGroup = 128, kGroups = kDepth / kGroup, kExperts = 2;
constexpr std::array kScaleTypes{F16, BF16, F32};

// Makes a graph and its inputs together.
class Maker {
 public:
  Case made;

  Value variable(const TensorType& type) { return given(Tensor::random(type, made.inputs.size())); }
  Value constant(const TensorType& type) { return constant(Tensor::random(type, made.inputs.size())); }
  Value constant(Tensor tensor) {
    made.options.constants.push_back(static_cast<int>(made.inputs.size()));
    return given(std::move(tensor));
  }

  Value tokens(DType dtype = BF16) { return variable({dtype, {kTokens, kDepth}}); }
  Value block_tokens() { return dequantize(tokens(E4M3), variable({F32, {kTokens, kGroups}})); }
  Value counts() { return given(tensor_of({S32, {kExperts}}, {1, 2})); }

  Value order(DType dtype) {
    Tensor columns({dtype, {kDepth}});
    for (int64_t k = 0; k < kDepth; ++k) columns.set(k, static_cast<double>(k * 37 % kDepth));
    return constant(std::move(columns));
  }

  QuantizedWeights int4(DType zero = U4, DType scale = BF16) {
    return {constant({U4, {kRows, kDepth}}), constant({scale, {kRows, kGroups}}), constant({zero, {kRows, kGroups}})};
  }

  // [rows, columns] from words that hold eight rows each, as in a GPTQ file.
  Value nibbles(int64_t rows, int64_t columns) {
    Tensor words({S32, {rows / 8, 1, columns}});
    for (int64_t i = 0; i < words.type().elements(); ++i) words.set(i, static_cast<std::int32_t>(i * 0x9e3779b1));
    const Value shifts = made.graph.iota({S32, {rows / 8, 8, columns}}, 1) * 4;
    return reshape(shift_right_logical(constant(std::move(words)), shifts) & 15, {rows, columns});
  }

 private:
  Value given(Tensor tensor) { return made.graph.parameter(made.inputs.emplace_back(std::move(tensor)).type()); }
};

class Catalog {
 public:
  std::vector<Case> cases;

  void add(std::string name, const std::function<Value(Maker&)>& build) {
    Maker maker{{.name = std::move(name)}};
    maker.made.graph.output(build(maker));
    cases.push_back(maker.made);
  }

  void add_linear(std::string name, const std::function<QuantizedWeights(Maker&)>& weights, DType x = BF16) {
    add(std::move(name), [&](Maker& m) {
      const Value tokens = m.tokens(x);
      return linear(tokens, weights(m));
    });
  }
};

void add_zero_points(Catalog& catalog) {
  for (const DType dtype : {S4, U4, S8, U8, S32, S64, F16, BF16, F32}) {
    for (const Shape& shape : {Shape{}, {kRows, 1}, {kRows, kGroups}}) {
      for (const auto part : {&QuantizedWeights::zero, &QuantizedWeights::offset}) {
        const TensorType type{dtype, shape};
        catalog.add_linear(
            format("{} {}", to_string(type), part == &QuantizedWeights::zero ? "zero" : "offset"), [&](Maker& m) {
              QuantizedWeights weights{m.constant({U4, {kRows, kDepth}}), m.constant({BF16, {kRows, kGroups}})};
              weights.*part = m.constant(type);
              return weights;
            });
      }
    }
    catalog.add_linear(format("{} zero, FP8 tokens", name_of(dtype)), [&](Maker& m) { return m.int4(dtype); }, E4M3);
    catalog.add(format("{} zero, in bf16", name_of(dtype)), [&](Maker& m) {
      const QuantizedWeights weights = m.int4(dtype);
      return dense(m.tokens(), dequantize(weights.codes, weights.scale, *weights.zero));
    });
  }
}

void add_scales(Catalog& catalog, DType scale) {
  const std::string_view name = name_of(scale);
  for (const DType codes : {S4, S8, E4M3}) {
    for (const Shape& shape : {Shape{}, {kRows, 1}, {kRows, kGroups}}) {
      catalog.add_linear(format("{} by {}", name_of(codes), to_string({scale, shape})), [&](Maker& m) {
        return QuantizedWeights{m.constant({codes, {kRows, kDepth}}), m.constant({scale, shape})};
      });
    }
  }
  const auto blocks = [&](Maker& m) {
    return QuantizedWeights{
        m.constant({E4M3, {kRows, kDepth}}), m.constant({scale, {2, kGroups}}), {}, {}, 128, {}, 128};
  };
  catalog.add_linear(format("FP8 blocks by {}, bf16 tokens", name), blocks);
  catalog.add(format("FP8 blocks by {}", name), [&](Maker& m) {
    const Value x = m.block_tokens();
    return linear(x, blocks(m), {.bias = m.constant({scale, {kRows}}), .result_type = BF16});
  });
  catalog.add(format("{} scales converted to bf16", name), [&](Maker& m) {
    const QuantizedWeights weights = m.int4(U4, scale);
    return dense(m.tokens(), dequantize(weights.codes, convert(weights.scale, BF16), *weights.zero));
  });
}

void add_orders(Catalog& catalog) {
  for (const DType dtype : {U8, S32, S64}) {
    for (const DType x : {BF16, E4M3}) {
      const auto ordered = [&](Maker& m) {
        QuantizedWeights weights = m.int4(x == BF16 ? S32 : U4);
        weights.order = m.order(dtype);
        return weights;
      };
      catalog.add_linear(format("{} order, {} tokens", name_of(dtype), name_of(x)), ordered, x);
    }
  }
}

void add_words(Catalog& catalog) {
  for (const int bias : {0, 1}) {
    catalog.add_linear(format("words, zero points stored less {}", bias), [&](Maker& m) {
      return QuantizedWeights{transpose(m.nibbles(kDepth, kRows)), transpose(m.constant({F16, {kGroups, kRows}})),
                              m.nibbles(kRows, kGroups) + bias};
    });
  }
  catalog.add_linear("words, ordered", [&](Maker& m) {
    return QuantizedWeights{.codes = convert(transpose(m.nibbles(kDepth, kRows)), U4),
                            .scale = m.constant({F16, {kRows, kGroups}}),
                            .order = m.order(S32)};
  });
  catalog.add_linear("bytes, ordered", [&](Maker& m) {
    return QuantizedWeights{.codes = reshape(bitcast(m.constant({U8, {kRows, kDepth / 2}}), U4), {kRows, kDepth}),
                            .scale = m.constant({F16, {kRows, kGroups}}),
                            .order = m.order(S32)};
  });
}

// With no zero point, the weights are FP8 blocks.
void add_gated_and_grouped(Catalog& catalog, std::optional<DType> zero) {
  const std::string name = zero ? format("{} zero", name_of(*zero)) : "FP8 blocks";
  const auto tokens = [&](Maker& m) { return zero ? m.tokens() : m.block_tokens(); };
  const auto weights = [&](Maker& m, Shape leading) {
    const auto part = [&](DType dtype, int64_t rows, int64_t columns) {
      Shape shape = leading;
      shape.insert(shape.end(), {rows, columns});
      return m.constant({dtype, shape});
    };
    const Value codes = part(zero ? U4 : E4M3, kRows, kDepth);
    const Value scale = part(zero ? BF16 : F32, zero ? kRows : kRows / kGroup, kGroups);
    return zero ? dequantize(codes, scale, part(*zero, kRows, kGroups)) : dequantize(codes, scale);
  };
  for (const bool grouped : {false, true}) {
    const auto add = [&](std::string_view form, const std::function<Value(const std::function<Value()>&)>& build) {
      catalog.add(format("{}, {}{}", name, form, grouped ? ", grouped" : ""), [&](Maker& m) {
        const Value x = tokens(m), counts = m.counts();
        return build(
            [&] { return grouped ? grouped_dense(x, weights(m, {kExperts}), counts) : dense(x, weights(m, {})); });
      });
    };
    add("plain", [](const auto& project) { return project(); });
    add("halves", [](const auto& project) { return glu(project(), Activation::Silu); });
    add("interleaved", [](const auto& project) { return glu(project(), Activation::Silu, {.interleaved = true}); });
    add("two weights", [](const auto& project) {
      const Value gate = project();
      return silu(gate) * project();
    });
  }
}

}  // namespace

std::vector<Case> layers_of_every_constant() {
  Catalog catalog;
  add_zero_points(catalog);
  for (const DType scale : kScaleTypes) add_scales(catalog, scale);
  add_orders(catalog);
  add_words(catalog);
  for (const std::optional<DType> zero : {std::optional<DType>(), {U4}, {S32}}) add_gated_and_grouped(catalog, zero);
  return std::move(catalog.cases);
}

}  // namespace fusemm::test
