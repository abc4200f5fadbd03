"""Where each node runs, and why."""
