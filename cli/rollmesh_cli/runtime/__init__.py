"""The inside of a service's process: its main program, threads, memory and command line."""
