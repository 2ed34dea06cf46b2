"""Threads, child processes and Dask workers."""
