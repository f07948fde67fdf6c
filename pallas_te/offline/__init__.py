"""Compiles for an H100 on a machine without one, and reads the result. Needs the `offline` extra."""
