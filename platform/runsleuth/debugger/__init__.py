"""The platform's first customer: an env of broken training runs, its agents, and `diagnose`."""
