"""The models that the examples train and serve."""
