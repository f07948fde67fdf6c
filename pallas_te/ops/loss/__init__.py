"""The output head of a language model, fused with its loss."""
