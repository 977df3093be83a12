"""What is known of a training run, and its feature vector."""
