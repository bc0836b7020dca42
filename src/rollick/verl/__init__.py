"""Runs a verl script: its overrides become a rollick config."""
