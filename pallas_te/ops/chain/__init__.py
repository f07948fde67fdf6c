"""Runs stages: `fusion` groups them into chains, `mesh` splits a chain over devices, and `vjp` differentiates it."""
