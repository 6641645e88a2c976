#pragma once

#include <cstdint>
#include <utility>

namespace fusemm::cuda {

/// A CUcontext. A green context, which has only some of a GPU's SMs, is one too.
using Context = void*;

/// The thread's current context; without one, device 0's primary context becomes current.
Context current_context();
Context primary_context(int device);
/// The context in which work on a stream of this device runs. For a default stream it is the thread's, if that is on
/// the device, and else the primary one.
Context context_of(void* stream, int device);
/// Tells a context from all others, also from a later one at its address.
using ContextId = std::pair<Context, std::uint64_t>;
ContextId id_of(Context context);

int current_device();
/// The SMs that the current context may use.
int current_sm_count();

/// Makes a context current for a while. Null leaves the thread as it is.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  Context previous_ = nullptr;
  bool switched_ = false;
};

/// Where a program was loaded. The default is nowhere, as for the CPU.
class Home {
 public:
  static Home current();

  /// Keeps the thread's context if that is on the same GPU, since its default stream orders the caller's work. Any
  /// other thread borrows the home's.
  [[nodiscard]] ContextScope enter() const;

 private:
  int device_ = 0;
  Context context_ = nullptr;
};

}  // namespace fusemm::cuda
