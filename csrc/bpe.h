#pragma once

#include <nanobind/nanobind.h>

namespace treadle {

// Adds the class `Bpe` to the module.
void bind_bpe(nanobind::module_& module);

}  // namespace treadle
