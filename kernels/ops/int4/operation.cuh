// One product of 16-bit activations and 4-bit weights.
#pragma once
#include "int4/strip.cuh"
#include "rounded_output.cuh"

using Output = RoundedOutput;

#include "single.cuh"
