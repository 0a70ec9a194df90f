// Takes the place of unit.cpp for an ISA that changes only a few kernels of TREADLE_BASE_ISA. Compiling the others
// again would give the same code, and add half to the time of the build.
#include "attention.h"
#include "gather.h"
#include "matmul.h"
#include "peaks.h"
#include "span_amx.h"

namespace treadle::TREADLE_BASE_ISA {
const Kernels& kernels();
}

namespace treadle::TREADLE_ISA {
namespace {

Kernels base;

Kernels extend() {
  Kernels extended = base = TREADLE_BASE_ISA::kernels();
  extended.stage = [](const MatmulArgs& args, int row) {
    (is_compiled_here(args.matrix.format) ? stage : base.stage)(args, row);
  };
  extended.gather_staged = [](const MatmulArgs& source, const int* rows, const MatmulArgs& args) {
    (is_compiled_here(args.matrix.format) ? gather_staged : base.gather_staged)(source, rows, args);
  };
  extended.matmul = [](const MatmulArgs& args, int band, int first_place, int num_places) {
    (is_compiled_here(args.matrix.format) ? matmul : base.matmul)(args, band, first_place, num_places);
  };
#ifdef TREADLE_HAS_AMX
  extended.attend = [](const AttentionArgs& args, const AttentionTask& task, int kv_head, float* scratch) {
    const bool suits = AmxSpan::suits(args.cache, task.num_rows * args.heads / args.cache.heads);
    (suits ? run_task<AmxSpan> : base.attend)(args, task, kv_head, scratch);
  };
#endif
  extended.multiply_at_peak = multiply_at_peak;
  return extended;
}

}  // namespace

const Kernels& kernels() {
  static const Kernels kKernels = extend();
  return kKernels;
}

}  // namespace treadle::TREADLE_ISA
