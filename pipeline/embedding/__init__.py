"""Making a run: `flow` has the steps in order, and the other modules serve it."""
