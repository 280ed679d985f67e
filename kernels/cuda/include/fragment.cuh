// The accumulator fragment: a lane's share of one MMA's result.
//
// The weights are the MMA's first operand, so its rows are output columns and its columns are tokens. Of 16 columns
// and 8 tokens, a lane holds four sums. The weights' decoder says how far apart the two columns are:
//
//                          column COLUMN_STEP * (lane / 4)    COLUMN_GAP further
//   token 2 * (lane % 4)                 x                           z
//   the next token                       y                           w
//
// With a gap of 1, eight lanes fill a 32-byte sector of the output, and no transpose through shared memory is needed.
#pragma once
#include "ptx.cuh"

constexpr int M_FRAGMENTS = BLOCK_M / 8;
template <int COLUMN_GAP>
constexpr int COLUMN_STEP = COLUMN_GAP == 1 ? 2 : 1;
