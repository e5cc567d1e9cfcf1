"""Compare runs, and explain their differences."""
