"""One folder a task: one kind of job that a model is for. `inlay.tasklib.registry` finds them."""
