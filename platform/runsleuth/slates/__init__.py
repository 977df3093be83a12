"""Learning to order candidates from logs: the logs, the model, and estimates of its value. Nothing here needs Ray."""
