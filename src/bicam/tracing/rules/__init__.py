"""Backward passes other than the true gradient. None changes a forward value."""
