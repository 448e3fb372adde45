"""Expert parallelism. Users call the functions of `layer`, which are made of the other modules' `Op`s."""
