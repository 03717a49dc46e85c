"""Data for people to look at."""
