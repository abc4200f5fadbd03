"""Quantize a decoder a layer at a time, trace its loss, and mend it. This is what any NPU needs."""
