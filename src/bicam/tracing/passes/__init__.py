"""The ways to run the user's forward for a method."""
