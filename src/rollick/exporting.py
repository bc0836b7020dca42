"""Writes a checkpoint as a Hugging Face model."""
