"""What is known of PyTorch's tests: their rules, their output and their reports."""
