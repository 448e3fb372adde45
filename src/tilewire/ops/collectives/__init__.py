"""The collectives, a file for each."""
