#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "backends/cpu/memory.h"
#include "backends/cpu/schedule.h"

namespace fusemm::cpu {

/// The values of a grid maximum. Threads raise them in any order and still reach the same bits.
class GridMaximum {
 public:
  GridMaximum(const plan::Value& reduction, const plan::Point& extent);

  /// Takes in consecutive columns.
  void raise(plan::Point first, std::span<const host::Lane> lanes);
  /// `lanes` must be one long if the columns are reduced.
  void read(const plan::Point& first, std::span<host::Lane> lanes) const;

 private:
  int64_t position(const plan::Point& point) const;

  DType dtype_;
  plan::Point strides_{};
  std::vector<host::Lane> maxima_;
};

/// A matmul's accumulators, along a row.
using Accumulators = std::array<std::span<host::Lane>, 2>;

/// What the threads of one launch share.
struct Launch {
  Launch(const plan::Expression& expression, const plan::Point& extent, bool is_map, Memory memory);

  const plan::Expression& expression;
  plan::Point extent;
  Memory memory;
  Schedule schedule;
  std::vector<plan::Axes> variation;
  std::map<plan::ValueId, GridMaximum> maxima;
};

/// One thread's evaluation of an expression. Each value is computed for a chunk of columns at a time.
class Interpreter {
 public:
  explicit Interpreter(Launch& launch);

  /// Runs the sweeps over `columns` points from `first` on, which must be a whole row if there are row reductions,
  /// and whole blocks. `accumulators` are those at these points.
  void run(std::span<const Sweep> sweeps, const plan::Point& first, int64_t columns,
           const Accumulators& accumulators = {});

 private:
  void run_chunk(const Sweep& sweep, const plan::Point& first, int64_t count, const Accumulators& accumulators);
  void compute(plan::ValueId id, const plan::Point& first, std::span<host::Lane> out, const Accumulators& accumulators);
  void load(const plan::Value& value, plan::Point first, std::span<host::Lane> out);
  void reduce(plan::ValueId id, const plan::Point& first, int64_t count);
  void reduce_blocks(const plan::Value& value, std::span<host::Lane> out);
  void store(const plan::Store& store, const plan::Point& first, int64_t count);

  const plan::Value& value_of(plan::ValueId id) const { return launch_.expression.values[id]; }
  std::span<host::Lane> lanes_of(plan::ValueId id, int64_t count) {
    return std::span(lanes_).subspan(id * width_, count);
  }
  bool varies_in_row(plan::ValueId id) const { return (launch_.variation[id] & plan::bit(plan::Column)) != 0; }

  Launch& launch_;
  int64_t width_;
  std::vector<host::Lane> lanes_;
  std::vector<host::Lane> converted_;
  std::vector<host::Lane> row_totals_;  // By ValueId, and not yet rounded.
};

}  // namespace fusemm::cpu
