"""Files in, devices out: one reader for each format, chosen by a file's content."""
