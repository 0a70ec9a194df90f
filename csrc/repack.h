// Moves weights that come quantised, in GGUF's blocks, into the packed layout. No value changes.
#pragma once

#include "layout.h"

namespace treadle {

// How much of a stored row the matrix reads.
int64_t stored_row_bytes(const MatrixView& matrix);

// With `paired_nibbles` a byte of MXFP4 holds two neighbours, as in safetensors, and not inputs i and i + 16.
void repack_row(const MatrixView& matrix, int place, const uint8_t* row, bool paired_nibbles);

}  // namespace treadle
