"""Question files, run files, replay and reports."""
