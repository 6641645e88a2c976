#pragma once

#include <string>

#include "backends/native/codegen/epilogue.h"
#include "backends/native/gemm/portable/config.h"

namespace fusemm::native::portable {

/// Writes the kernels of one matmul. What all configurations share is written once, and the result owns its data.
class SourceWriter {
 public:
  SourceWriter(const plan::Matmul& matmul, const plan::Request& request);

  const ArgumentList& arguments() const { return arguments_; }
  int64_t state_bytes() const { return epilogue_.state_bytes; }
  int64_t shared_bytes(const Config& config) const;

  plan::KernelSource source(const Config& config, const plan::Pdl& pdl) const;

 private:
  ArgumentList arguments_;
  EpilogueCode epilogue_;
  std::string addresses_;
  std::string expert_rows_ = "NoExperts";  ///< A type of kernels/gemm/portable/expert_rows.cuh.
  bool has_wide_k_;                        ///< Whether a position along K needs 64 bits.
};

}  // namespace fusemm::native::portable
