// Which arithmetic goes with which format of weights.
#pragma once

#include "dense.h"
#include "quantised.h"
#include "rotated.h"

namespace treadle::TREADLE_ISA {

// extension.cpp leaves the other formats to the ISA that it extends.
constexpr bool is_compiled_here([[maybe_unused]] Format format) {
#if defined(TREADLE_HAS_AMX)
  return traits(format).is_rotated();
#elif defined(TREADLE_HAS_BF16_DOT)
  return format == Format::bf16;
#else
  return true;
#endif
}

// Calls the body with an empty Dense, Quantised or Rotated, whose type says how the format multiplies.
template <class Body>
TREADLE_INLINE void with_format(Format format, Body&& body) {
  with_constant_format(format, [&]<Format kFormat>() TREADLE_LAMBDA {
    if constexpr (!is_compiled_here(kFormat))
      return;
    else if constexpr (traits(kFormat).is_rotated())
      body(Rotated<kFormat>{});
    else
      body(std::conditional_t<traits(kFormat).is_quantised(), Quantised<kFormat>, Dense<kFormat>>{});
  });
}

}  // namespace treadle::TREADLE_ISA
