#pragma once

#include "backends/cpu/memory.h"
#include "plan/attention.h"

namespace fusemm::cpu {

void run_work(const plan::Attention& attention, Memory memory);

}  // namespace fusemm::cpu
