"""What the tasks share that take one photo or text through one graph. They are plain tensors, with the model's own
preprocessing before the graph and a `Head` after it."""
