"""Running functions in threads, processes and Ray actors, behind one interface."""
