"""Measurements that the docs quote, run from the repository's root.

`python -m benchmarks` runs `sections`, for docs/performance.md. The scripts for other pages run as
`python -m benchmarks.NAME`.
"""
