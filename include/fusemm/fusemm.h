#pragma once

// The whole public API.

#include "fusemm/attention.h"
#include "fusemm/error.h"
#include "fusemm/evaluate.h"
#include "fusemm/experts.h"
#include "fusemm/explain.h"
#include "fusemm/files.h"
#include "fusemm/graph.h"
#include "fusemm/ops.h"
#include "fusemm/options.h"
#include "fusemm/program.h"
#include "fusemm/quantized.h"
#include "fusemm/tensor.h"
#include "fusemm/tune.h"
#include "fusemm/types.h"
