"""Signed 4-bit integers times signed 4-bit integers, exact in int32."""
