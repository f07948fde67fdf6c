"""Differentiable functions. Each describes a `Chain` of stages and runs it."""
