// Which arithmetic goes with which format of weights.
#pragma once

#include "dense.h"
#include "quantised.h"
#include "rotated.h"

namespace treadle::TREADLE_ISA {

// Calls the body with an empty Dense, Quantised or Rotated, whose type says how the format multiplies.
template <class Body>
TREADLE_INLINE void with_format(Format format, Body&& body) {
  with_constant_format(format, [&]<Format kFormat>() TREADLE_LAMBDA {
    if constexpr (traits(kFormat).is_rotated())
      body(Rotated<kFormat>{});
    else
      body(std::conditional_t<traits(kFormat).is_quantised(), Quantised<kFormat>, Dense<kFormat>>{});
  });
}

}  // namespace treadle::TREADLE_ISA
