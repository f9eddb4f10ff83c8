"""`engine=flower`: Flower's simulation on Ray, in a guarded child process."""
