"""Measurements that are not workloads of `calotype bench`. Run each as `python -m benchmarks.NAME`."""
