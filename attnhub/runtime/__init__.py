"""Running a call: plans, the torch ops, autograd, and watching what ran."""
