"""Users' mask and score functions: tracing them into programs, and what can be done with a program in plain PyTorch."""
