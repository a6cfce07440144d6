"""Readers that turn files, tables and queries into checked edges or walks."""
