// Compiled once for each ISA, into a namespace of its own.
#include "attention.h"
#include "convolution.h"
#include "delta.h"
#include "eviction_scores.h"
#include "gather.h"
#include "matmul.h"
#include "norm.h"
#include "pack.h"
#include "peaks.h"
#include "repack.h"
#include "route.h"
#include "sample.h"
#include "unpack.h"

namespace treadle::TREADLE_ISA {

const Kernels& kernels() {
  static constexpr Kernels kKernels = {
      .pack = pack,
      .repack = repack,
      .unpack_row = unpack_row,
      .stage = stage,
      .gather_staged = gather_staged,
      .matmul = matmul,
      .reduce_rank = reduce_rank,
      .add_updates = add_updates,
      .activate_row = activate_row,
      .add_norm = add_norm,
      .rotate_and_cache = rotate_and_cache,
      .attend = attend,
      .merge_spans = merge_spans,
      .add_eviction_scores = add_eviction_scores,
      .gated_convolution = gated_convolution,
      .gated_delta = gated_delta,
      .route = route,
      .sample = sample,
      .read_memory = read_memory,
      .multiply_at_peak = multiply_at_peak,
  };
  return kKernels;
}

}  // namespace treadle::TREADLE_ISA
