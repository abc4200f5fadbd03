"""One folder a task: one kind of job that a model is for. The rest of Inlay finds them through `registry`."""
