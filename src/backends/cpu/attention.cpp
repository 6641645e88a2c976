#include "backends/cpu/attention.h"

#include "host/attention.h"

namespace fusemm::cpu {

void run_work(const plan::Attention& attention, Memory memory) {
  const auto reader_of = [&](const plan::Access& access) -> host::Attending::Reader {
    return [&](int64_t batch, int64_t row, std::span<host::Lane> lanes) {
      memory.load(access, {batch, row, 0}, DType::F64, lanes);
    };
  };
  const auto element = [&](const plan::Access& access, const plan::Point& point) {
    host::Lane lane{};
    memory.load(access, point, access.dtype, {&lane, 1});
    return lane;
  };
  const auto factors_of = [&](const std::vector<plan::Access>& accesses) {
    std::vector<host::Attending::Factor> factors;
    for (const plan::Access& access : accesses) {
      factors.emplace_back([&](int64_t request, int64_t head) { return element(access, {request, head, 0}).real; });
    }
    return factors;
  };
  host::Attending attending{.requests = attention.requests,
                            .tokens = attention.tokens,
                            .kv_heads = attention.kv_heads,
                            .group = attention.group,
                            .head_size = attention.head_size,
                            .pages = attention.pages,
                            .page_size = attention.page_size,
                            .pages_per_request = attention.pages_per_request,
                            .scale = attention.scale,
                            .soft_cap = attention.soft_cap,
                            .window = attention.window,
                            .query = reader_of(attention.query),
                            .keys = reader_of(attention.keys),
                            .values = reader_of(attention.values),
                            .score_factors = factors_of(attention.score_factors),
                            .value_factors = factors_of(attention.value_factors)};
  if (const auto& lengths = attention.lengths) {
    attending.length = [&](int64_t request) { return element(*lengths, {request, 0, 0}).whole; };
  }
  if (const auto& table = attention.page_table) {
    attending.page = [&](int64_t request, int64_t position) { return element(*table, {request, 0, position}).whole; };
  }
  host::attend(attending, [&](int64_t request, int64_t row, std::span<host::Lane> result, double log_sum_exp) {
    memory.store(attention.result, {request, row, 0}, result);
    const host::Lane lane{.real = log_sum_exp};
    if (attention.log_sum_exp) memory.store(*attention.log_sum_exp, {request, row, 0}, {&lane, 1});
  });
}

}  // namespace fusemm::cpu
