"""The ways to run a step in less memory, and the runner that combines them by a plan."""
