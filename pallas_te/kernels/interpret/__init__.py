"""Runs kernels on the CPU. Imported only to interpret one, since it reaches deep into JAX's private code."""
