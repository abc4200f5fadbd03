"""The commands' steps, in order. No other package knows that order."""
