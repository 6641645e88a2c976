#include "passes/rewrite/recognize/roles.h"

#include <algorithm>
#include <set>

#include "ir/layout.h"

namespace fusemm::passes {
namespace {

// The finest digits of the line that any of the indices tells apart, if they all cut it in ways that agree.
std::optional<Digits> digits_of_line(const std::vector<Index>& indices, int64_t lines) {
  std::set<int64_t> cuts{lines};
  for (const Index& index : indices) {
    if (!index.is_known()) return std::nullopt;
    for (const Digit& digit : index.digits()) {
      if (digit.variable == kLine) cuts.insert({digit.divisor, digit.divisor * digit.count()});
    }
  }
  Digits digits;
  for (int64_t below = 1; const int64_t cut : cuts) {
    if (cut % below != 0 || cut > lines) return std::nullopt;
    if (cut > below) digits.push_back({kLine, below, cut / below, lines});
    below = cut;
  }
  return digits;
}

// How far the index moves with one of those digits.
int64_t stride_of(const Index& index, const Digit& finest) {
  int64_t stride = 0;
  for (const Digit& digit : index.digits()) {
    const bool covers = digit.divisor <= finest.divisor && finest.divisor < digit.divisor * digit.count();
    if (digit.variable == kLine && covers) stride += digit.stride * (finest.divisor / digit.divisor);
  }
  return stride;
}

// Keeps the matmul's dimensions apart, since a parameter's layout may part those that row-major order would merge.
std::vector<Index> coordinates_of(const ir::Graph& graph, const Spelling& spelling) {
  const ir::Node& dot = graph[spelling.second_matmul];
  std::vector<Index> coordinates;
  int64_t inner = spelling.extent[kLine];
  for (std::size_t i = 0; i < dot.get<ir::DotAttributes>().lhs_batch.size(); ++i) {
    inner /= dot.type.shape[i];
    coordinates.push_back(divide(Index::variable(kLine, spelling.extent[kLine]), inner).quotient);
  }
  return coordinates;
}

}  // namespace

std::optional<Roles> roles_in(const ir::Graph& graph, const Spelling& spelling,
                              const std::optional<Place>& page_table) {
  const Affine end = spelling.mask.end.value_or(Affine{spelling.extent[kKey]});
  Roles roles{.lengths = end};
  if (spelling.mask.begin) {
    const Affine window = end.plus(*spelling.mask.begin, -1);
    if (!window.terms.empty() || !window.fixed.is_constant() || window.fixed.base() < 1) return std::nullopt;
    roles.window = window.fixed.base();
  }

  std::vector<Index> of_requests;
  for (const auto& [place, factor] : end.terms) of_requests.push_back(place.index);
  if (page_table) of_requests.push_back(page_table->index);
  const Index& query = spelling.query.index;
  std::vector<Index> all = coordinates_of(graph, spelling);
  all.insert(all.end(), of_requests.begin(), of_requests.end());
  all.insert(all.end(), {query, spelling.keys.index, spelling.values.index, end.fixed});
  std::optional<Digits> digits = digits_of_line(all, spelling.extent[kLine]);
  if (!digits) return std::nullopt;

  std::ranges::stable_sort(*digits, std::greater(), [&](const Digit& digit) { return stride_of(query, digit); });
  for (const Digit& digit : *digits) {
    const auto moves = [&](const Index& index) { return stride_of(index, digit) != 0; };
    const bool picks_request = std::ranges::any_of(of_requests, moves);
    if (moves(spelling.keys.index) || moves(spelling.values.index)) {
      (picks_request || moves(end.fixed) ? roles.request : roles.kv_head).push_back(digit);
    } else if (picks_request) {
      return std::nullopt;  // Lines that share their keys have lengths of their own.
    } else {
      (moves(end.fixed) ? roles.token : roles.group).push_back(digit);
    }
  }
  // Where nothing tells requests from KV heads, the query's first dimension is the request.
  if (roles.request.empty() && !page_table && roles.kv_head.size() > (roles.token.empty() ? 1 : 0)) {
    roles.request.push_back(roles.kv_head.front());
    roles.kv_head.erase(roles.kv_head.begin());
  }

  // Each token must see one key more than the one before.
  for (int64_t inner = count_of(roles.token); const Digit& digit : roles.token) {
    inner /= digit.count();
    if (stride_of(end.fixed, digit) != inner) return std::nullopt;
  }
  roles.lengths.fixed = end.fixed + (count_of(roles.token) - 1);
  return roles;
}

}  // namespace fusemm::passes
