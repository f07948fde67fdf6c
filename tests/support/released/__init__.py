"""Files that release 0.1.0 wrote. Never rewrite them: add a later release's files beside them."""
