"""Several devices of one model at work on a list of problems, on one host or on a cluster."""
