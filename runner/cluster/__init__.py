"""Running on Ray. It imports Ray, and never torch."""
