"""Mosaic GPU kernels on one device's arrays, each beside its `jnp` twin.

Scales come in as arguments. Nothing here knows about meshes, autodiff or recipes.
Every function takes and returns logical shapes; padding stays inside.
"""
