"""Rewrites that spell an operator in others. A target's rule names the one that repairs what it refuses."""
