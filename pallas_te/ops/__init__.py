"""Differentiable functions. Each checks its arguments, describes its work as `stages`, and has `chain` run them."""
