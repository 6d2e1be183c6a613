"""One capability file per backend."""
