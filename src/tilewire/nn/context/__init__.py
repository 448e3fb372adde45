"""Running a model of `transformers` on a sequence of which each rank holds some tokens."""
