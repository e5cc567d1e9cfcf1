"""Estimate, order and forecast work. Real runs and `plan` share all of it."""
