"""`Stage`, the unit that ops are described in, and every stage but the dense product."""
