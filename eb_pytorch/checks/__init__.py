"""What can be known early of whether an install will go wrong. Each check is a small function of plain data."""
