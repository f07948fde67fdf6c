"""Delayed scaling's state, and the code in which a gradient reports new amaxes to it."""
