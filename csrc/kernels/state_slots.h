// Carries a recurrent state from slot to slot.
#pragma once

#include "math.h"

namespace treadle::TREADLE_ISA {

// Calls advance(state, first_row, end_row) for each run of a sequence's rows that share a slot. `state` is the `size`
// floats from `offset` on in that slot, and holds what the rows before have left.
template <class Advance>
TREADLE_INLINE void for_slots(const SequenceSlots& sequences, int sequence, const StateView& states, size_t offset,
                              size_t size, Advance&& advance) {
  const int end = sequences.row_offsets[sequence + 1];
  int past_slot = sequences.past_slots[sequence];
  for (int row = sequences.row_offsets[sequence]; row < end;) {
    const int first_row = row, slot = sequences.slots[row];
    while (row < end && sequences.slots[row] == slot) ++row;
    float* state = states[slot] + offset;
    if (past_slot < 0)
      std::memset(state, 0, size * sizeof(float));
    else if (past_slot != slot)
      std::memcpy(state, states[past_slot] + offset, size * sizeof(float));
    advance(state, first_row, row);
    past_slot = slot;
  }
}

}  // namespace treadle::TREADLE_ISA
