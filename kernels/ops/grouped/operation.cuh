// Several products in one launch. The schedule sees their M blocks laid end to end, and then some idle ones, since the
// grid is sized for the worst way in which the rows could fall.
#pragma once
#include "ptx.cuh"

#if BITS == 4
#include "int4/strip.cuh"
#else
#include "plain.cuh"
#endif
#include "grouped/output.cuh"
#if LISTED
#include "grouped/listed.cuh"
#else
#include "grouped/stacked.cuh"
#endif
