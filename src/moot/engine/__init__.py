"""The scheduler, the runner and the step loop."""
