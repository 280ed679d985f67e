"""The kernel families of the int4 operation.

A launch takes (x, x's row stride, packed weights, bias or None, out). x holds M contiguous rows that each start on
16 bytes; the other tensors are contiguous and aligned.
"""

from gemmtune.kernels.int4.families import ampere, cpu, hopper, portable

FAMILIES = (hopper.FAMILY, ampere.FAMILY, portable.FAMILY, cpu.FAMILY)
