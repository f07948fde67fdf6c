"""Quantization in plain `jnp`, for studying formats and bounds that no kernel has."""
