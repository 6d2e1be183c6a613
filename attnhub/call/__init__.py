"""What a call is: its arguments, their checks, and the Problem that describes it."""
