"""A long run of mixed requests and faults against one served engine. Run it with `python -m benchmarks.soak`."""
