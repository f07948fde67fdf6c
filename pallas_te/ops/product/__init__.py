"""The dense stage. `gemms` has its three products, and the other modules serve that one."""
