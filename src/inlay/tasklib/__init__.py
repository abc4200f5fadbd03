"""What the tasks share: their contracts, and the parts from which they are made."""
