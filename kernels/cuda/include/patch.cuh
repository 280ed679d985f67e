// A lane's share of the output.
//
// The weights are the MMA's first operand, so its rows are output columns and its columns are tokens. For every 8
// tokens of a strip of 16 columns, a lane holds one 2x2 patch:
//
//                          column COLUMN_STEP * (lane / 4)    COLUMN_GAP further
//   token 2 * (lane % 4)                 x                           z
//   the next token                       y                           w
//
// With a gap of 1, eight lanes fill a 32-byte sector of the output, and no transpose through shared memory is needed.
#pragma once
#include "ptx.cuh"

constexpr int PATCHES = BLOCK_M / 8;  // in a strip, for each lane
constexpr int COLUMN_STEP = COLUMN_GAP == 1 ? 2 : 1;
