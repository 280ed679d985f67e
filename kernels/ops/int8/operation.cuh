// One product of 16-bit activations and 8-bit weights.
#pragma once
#include "int8/strip.cuh"
#include "rounded_output.cuh"

using Output = RoundedOutput;

#include "single.cuh"
