"""Measurements that the docs quote, run from the repository's root.

`python -m benchmarks` makes those of docs/performance.md from `sections`. A script of another page runs as
`python -m benchmarks.NAME`.
"""
