"""Ships an experiment to a cluster, and runs it as a Ray job."""
