"""Programs that work on the checkout. They are not installed."""
