// Of fusemm/graph.h.

#include <map>

#include "bindings.h"
#include "casters.h"

namespace fusemm::python {
namespace {

using namespace nb::literals;
using Unary = Value (*)(const Value&);
using Binary = Value (*)(const ValueOrNumber&, const ValueOrNumber&);
using Reduction = Value (*)(const Value&, const Axes&, bool);

const std::map<std::string, Unary> kUnary{{"abs", abs},
                                          {"sign", sign},
                                          {"floor", floor},
                                          {"ceil", ceil},
                                          {"exp", exp},
                                          {"expm1", expm1},
                                          {"round_even", round_even},
                                          {"round_away", round_away},
                                          {"log", log},
                                          {"log1p", log1p},
                                          {"logistic", logistic},
                                          {"tanh", tanh},
                                          {"erf", erf},
                                          {"erfc", erfc},
                                          {"sqrt", sqrt},
                                          {"rsqrt", rsqrt},
                                          {"cbrt", cbrt},
                                          {"is_finite", is_finite},
                                          {"sin", sin},
                                          {"cos", cos},
                                          {"tan", tan}};

const std::map<std::string, Binary> kBinary{{"equal", equal},
                                            {"not_equal", not_equal},
                                            {"maximum", maximum},
                                            {"minimum", minimum},
                                            {"power", power},
                                            {"atan2", atan2},
                                            {"shift_left", shift_left},
                                            {"shift_right_logical", shift_right_logical},
                                            {"shift_right_arithmetic", shift_right_arithmetic}};

const std::map<std::string, Reduction> kReductions{
    {"sum", reduce_sum}, {"product", reduce_product}, {"max", reduce_max}, {"min", reduce_min},
    {"and", reduce_and}, {"or", reduce_or},           {"xor", reduce_xor}, {"amax", amax}};

template <class Function>
Function named(const std::map<std::string, Function>& functions, const std::string& name) {
  if (!functions.contains(name)) throw Error("there is no operation called " + name);
  return functions.at(name);
}

std::vector<std::pair<DType, Shape>> pairs_of(const std::vector<TensorType>& types) {
  std::vector<std::pair<DType, Shape>> pairs;
  for (const TensorType& type : types) pairs.emplace_back(type.dtype, type.shape);
  return pairs;
}

Value constant(Graph& graph, DType dtype, const Shape& shape, const nb::bytes& data) {
  Tensor tensor({dtype, shape});
  if (data.size() != tensor.bytes().size()) throw Error("the bytes given are not those of " + to_string(tensor.type()));
  std::copy_n(static_cast<const std::byte*>(data.data()), data.size(), tensor.bytes().begin());
  return graph.constant(std::move(tensor));
}

void bind_value(nb::module_& module) {
  nb::class_<Value> value(module, "Value");
  value.def_prop_ro("dtype", &Value::dtype)
      .def_prop_ro("shape", &Value::shape)
      .def("named", &Value::named)
      .def("__repr__", [](const Value& x) { return to_string(x.type()); })
      .def("__neg__", [](const Value& x) { return -x; })
      .def("__invert__", [](const Value& x) { return ~x; });
  const auto define = [&](const char* name, const char* reflected, Binary function) {
    value.def(name, [function](const Value& x, const Operand& y) { return function(x, operand(y)); });
    if (reflected != nullptr) value.def(reflected, [function](const Value& x, double y) { return function(y, x); });
  };
  define("__add__", "__radd__", fusemm::operator+);
  define("__sub__", "__rsub__", fusemm::operator-);
  define("__mul__", "__rmul__", fusemm::operator*);
  define("__truediv__", "__rtruediv__", fusemm::operator/);
  define("__mod__", "__rmod__", fusemm::operator%);
  define("__and__", "__rand__", fusemm::operator&);
  define("__or__", "__ror__", fusemm::operator|);
  define("__xor__", "__rxor__", fusemm::operator^);
  define("__lt__", nullptr, fusemm::operator<);
  define("__le__", nullptr, fusemm::operator<=);
  define("__gt__", nullptr, fusemm::operator>);
  define("__ge__", nullptr, fusemm::operator>=);
}

void bind_graph_class(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def_static("parse", &Graph::parse, "text"_a, "file_name"_a = "")
      .def("__str__", [](const Graph& graph) { return to_string(graph); })
      .def(
          "parameter",
          [](Graph& graph, DType dtype, const Shape& shape, const Shape& strides, std::int64_t alignment) {
            return graph.parameter({dtype, shape}, {strides, alignment});
          },
          "dtype"_a, "shape"_a, "strides"_a = Shape(), "alignment"_a = 16)
      .def(
          "output",
          [](Graph& graph, const Value& value, const Shape& strides, std::int64_t alignment) {
            graph.output(value, {strides, alignment});
          },
          "value"_a, "strides"_a = Shape(), "alignment"_a = 16)
      .def("scalar", &Graph::scalar)
      .def("constant", constant)
      .def("iota", [](Graph& graph, DType dtype, const Shape& shape,
                      std::int64_t axis) { return graph.iota({dtype, shape}, axis); })
      .def_prop_ro("result_types", [](const Graph& graph) { return pairs_of(graph.result_types()); });
}

void bind_pointwise(nb::module_& module) {
  module.def("unary", [](const std::string& name, const Value& x) { return named(kUnary, name)(x); });
  module.def("binary", [](const std::string& name, const Operand& x, const Operand& y) {
    return named(kBinary, name)(operand(x), operand(y));
  });
  module.def("convert", convert);
  module.def("bitcast", bitcast);
  module.def("select", [](const Value& condition, const Operand& yes, const Operand& no) {
    return select(condition, operand(yes), operand(no));
  });
  module.def("clamp", [](const Value& x, const Operand& low, const Operand& high) {
    return clamp(x, operand(low), operand(high));
  });
  module.def("full_like", full_like);
}

void bind_movement(nb::module_& module) {
  module.def("broadcast_to", broadcast_to);
  module.def("broadcast_in_dim", broadcast_in_dim);
  module.def("reshape", reshape);
  module.def("transpose", nb::overload_cast<const Value&, const Axes&>(transpose));
  module.def("reverse", reverse);
  module.def("slice", slice, "x"_a, "start"_a, "limit"_a, "step"_a = Shape());
  module.def(
      "pad",
      [](const Value& x, const Operand& fill, const Shape& low, const Shape& high, const Shape& interior) {
        return pad(x, operand(fill), low, high, interior);
      },
      "x"_a, "fill"_a, "low"_a, "high"_a, "interior"_a = Shape());
  module.def("concatenate", concatenate);
  module.def("take", take);
  module.def("scatter", scatter, "x"_a, "indices"_a, "updates"_a);
  module.def("argmax", argmax, "x"_a, "axis"_a);
  module.def(
      "top_k",
      [](const Value& x, std::int64_t k) {
        const auto [values, indices] = top_k(x, k);
        return std::vector{values, indices};
      },
      "x"_a, "k"_a);
}

void bind_contractions(nb::module_& module) {
  module.def(
      "reduce",
      [](const std::string& name, const Value& x, const Axes& axes, bool keep_axes) {
        return named(kReductions, name)(x, axes, keep_axes);
      },
      "name"_a, "x"_a, "axes"_a, "keep_axes"_a = false);
  module.def(
      "dot_general",
      [](const Value& lhs, const Value& rhs, const Axes& lhs_batch, const Axes& rhs_batch, const Axes& lhs_contracting,
         const Axes& rhs_contracting, std::optional<DType> result_type, Precision precision) {
        return dot_general(lhs, rhs, {lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, result_type, precision});
      },
      "lhs"_a, "rhs"_a, nb::kw_only(), "lhs_batch"_a = Axes(), "rhs_batch"_a = Axes(), "lhs_contracting"_a = Axes(),
      "rhs_contracting"_a = Axes(), "result_type"_a = nb::none(), "precision"_a = "precise");
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_value(module);
  bind_graph_class(module);
  bind_pointwise(module);
  bind_movement(module);
  bind_contractions(module);
}

}  // namespace fusemm::python
