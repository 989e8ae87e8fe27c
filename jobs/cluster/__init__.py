"""All use of Ray: connecting to a local instance or a cluster, and running jobs on its nodes."""
