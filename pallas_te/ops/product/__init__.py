"""The dense stage. `gemms` has its three GEMMs, and the other modules serve that one."""
