"""What the tasks that make a token at a time share: the cache, sampling, and a stream that can be cancelled."""
