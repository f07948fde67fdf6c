"""Attention between heads, unquantized: by cuDNN, or by XLA in blocks of queries, so that no scores are stored."""
