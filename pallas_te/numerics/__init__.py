"""Formats, scales, quantized tensors and recipes. Nothing here knows about devices."""
