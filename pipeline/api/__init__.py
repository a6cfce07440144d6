"""The Python functions that use Spark. docs/python.md describes them."""
