"""Write the record of an install as it happens."""
