"""What each backend can do, on which GPU, and whether it is installed. Private."""
