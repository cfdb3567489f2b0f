"""Ranking and tuning all the problems of a workload, the most costly first."""
