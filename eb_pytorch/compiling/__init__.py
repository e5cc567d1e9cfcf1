"""What is known of PyTorch's build: its options, its libraries and its compile."""
