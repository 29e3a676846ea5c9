"""Votes, stopping rules and budgets, as controllers."""
