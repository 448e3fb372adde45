"""How hosts agree with each other, and how a fault reaches all of them."""
