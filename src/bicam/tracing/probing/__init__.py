"""Finding a model's `Structure`, or the reason that it has none."""
