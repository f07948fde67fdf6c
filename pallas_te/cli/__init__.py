"""The `pallas-te` command."""
