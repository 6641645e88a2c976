// One decode step of four requests over a paged FP8 cache. Lengths and pages stay on the device.

#include <fusemm/fusemm.h>

#include <iostream>

using namespace fusemm;

namespace {

constexpr std::int64_t kRequests = 4, kHeads = 16, kKvHeads = 2, kHeadSize = 128;
constexpr std::int64_t kPages = 12, kPageSize = 64, kPagesPerRequest = 4;

std::vector<Tensor> make_inputs() {
  const std::vector<double> lengths{200, 1, 0, 97};
  const std::vector<double> page_table{7, 2, 9, 4, /**/ 11, -1, -1, -1, /**/ -1, -1, -1, -1, /**/ 0, 5, -1, -1};
  return {Tensor::random({DType::BF16, {kRequests, kHeads, kHeadSize}}, 1),
          Tensor::random({DType::E4M3, {kPages, 2, kPageSize, kKvHeads, kHeadSize}}, 2, 16),
          {{DType::S32, {kRequests}}, lengths},
          {{DType::S32, {kRequests, kPagesPerRequest}}, page_table},
          {{DType::F32, {kKvHeads}}, std::vector{0.06, 0.07}}};
}

// Each page holds its keys and then its values. The kernel reads both where they are.
Value half_of(const Value& cache, std::int64_t which) {
  const Value half = slice(cache, {0, which, 0, 0, 0}, {kPages, which + 1, kPageSize, kKvHeads, kHeadSize});
  return reshape(half, {kPages, kPageSize, kKvHeads, kHeadSize});
}

Graph decode_step(const std::vector<Tensor>& inputs) {
  Graph graph;
  const Value query = graph.parameter(inputs[0].type()).named("query");
  const Value cache = graph.parameter(inputs[1].type()).named("cache");
  const Value lengths = graph.parameter(inputs[2].type()).named("lengths");
  const Value page_table = graph.parameter(inputs[3].type()).named("page_table");
  const Value scale = graph.parameter(inputs[4].type()).named("scale");
  const AttentionOptions options{
      .lengths = lengths, .page_table = page_table, .key_scale = scale, .value_scale = scale};
  graph.output(decode_attention(query, half_of(cache, 0), half_of(cache, 1), options));
  return graph;
}

}  // namespace

int main() try {
  const std::vector<Tensor> inputs = make_inputs();
  const Graph graph = decode_step(inputs);
  const Program program = compile(graph, {.strict = true});
  std::cout << program.explanation().text() << '\n';

  const Comparison comparison = compare(program.run(inputs)[0], evaluate(graph, inputs)[0]);
  std::cout << "Against the reference: " << to_string(comparison) << '\n';
  return comparison.within(default_tolerance(DType::BF16)) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
