#pragma once

#include <cstddef>
#include <functional>

#include "cuda/library.h"

namespace fusemm::cuda {

/// Owns a stream that does not wait for the default stream.
class Stream {
 public:
  Stream();

  void* get() const { return stream_.get(); }

 private:
  Owned<void*> stream_;
};

/// A CUDA graph, ready to replay.
class CapturedGraph {
 public:
  /// Captures what `enqueue(stream)` puts on a stream. Throws if it allocates or synchronizes.
  explicit CapturedGraph(const std::function<void(void*)>& enqueue);

  void launch(void* stream) const;
  /// How many kernels, copies and fills were captured.
  std::size_t nodes() const { return nodes_; }

 private:
  Owned<void*> executable_;
  std::size_t nodes_ = 0;
};

}  // namespace fusemm::cuda
