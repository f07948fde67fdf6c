"""Text, sentences and digits, as batches for the examples."""
