"""Starting the ranks of a run, and supervising them."""
