"""What `diagnose` looks for, what it says of each fault, and the fixes that it can try."""
