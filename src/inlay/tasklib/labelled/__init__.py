"""The user's own labels for photos, and the scores of a bundle and of its float model against them."""
