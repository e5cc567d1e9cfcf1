"""What is known about a run, how that is written down, and the folder that holds the runs."""
