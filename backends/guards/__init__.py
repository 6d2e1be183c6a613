"""What stands between a call and every backend: the checks of indices on a GPU, and the removal of padding."""
