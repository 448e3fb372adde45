"""The kernels that exist only to be measured."""
