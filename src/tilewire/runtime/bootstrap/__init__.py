"""Starting ranks, and joining them into a world."""
