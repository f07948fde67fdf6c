"""Training jobs built on pallas_te. Run one with `python -m examples.train_lm`."""
