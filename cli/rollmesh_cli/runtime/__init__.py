"""Settings of a process: threads, memory and its command line."""
