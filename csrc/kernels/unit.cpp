// Compiled once for each ISA, into a namespace of its own.
#include "attention.h"
#include "matmul.h"
#include "norm.h"
#include "pack.h"
#include "peaks.h"
#include "recurrent.h"
#include "route.h"
#include "sample.h"
#include "tally.h"

namespace treadle::TREADLE_ISA {

extern const Kernels kKernels = {pack,   unpack_row,  stage,       matmul,       add_norm,      rotate_and_cache,
                                 attend, merge_spans, tally,       convolve,     prepare_delta, apply_delta,
                                 route,  sample,      read_memory, multiply_idly};

}  // namespace treadle::TREADLE_ISA
