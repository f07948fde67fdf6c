"""`convert_function`, and the rules that it shares with `layers.convert`."""
