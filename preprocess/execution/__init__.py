"""Runs the conversion: tasks, worker processes, Ray, parts and locks."""
