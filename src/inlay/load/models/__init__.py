"""Find a model's files, and read its graph, its weights and its configs."""
