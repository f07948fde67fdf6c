"""The forms that a weight can come in, and the one type, `Weight`, that hides them from the rest."""
