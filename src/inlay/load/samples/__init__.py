"""Read the user's samples: arrays, and files of texts."""
