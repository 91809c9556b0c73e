"""Traces and times a step, for the planner."""
