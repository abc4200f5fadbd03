"""Calibration, rounding and the insertion of QuantizeLinear and DequantizeLinear nodes."""
