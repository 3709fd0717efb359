"""Finding each attention call of a pass, however the model writes it."""
