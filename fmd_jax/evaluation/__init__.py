"""Metrics of both papers, figures and the report. It reads samples, not models."""
