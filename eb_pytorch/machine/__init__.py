"""What the job has and uses: its limits, its budget, its processes and its deadline."""
