"""What any chip is, and what any rule is."""
