"""Measurements that need a process of their own. Each prints its figures as JSON."""
