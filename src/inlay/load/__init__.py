"""A folder or a hub name becomes a model that the pipeline can work on."""
