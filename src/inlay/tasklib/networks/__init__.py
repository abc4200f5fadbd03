"""A network is a graph that is rewritten, placed and calibrated whole. This reads, runs and scores one."""
