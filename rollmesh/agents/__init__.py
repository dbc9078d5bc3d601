"""What users write agents with, and the processes in which their agents run."""
