"""How data travels: in kernels' chunks, by copy engines, and between nodes."""
