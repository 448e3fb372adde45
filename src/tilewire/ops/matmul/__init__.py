"""The GEMMs that communicate, a file for each."""
