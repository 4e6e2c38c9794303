"""Saved models of earlier formats as the current one. Only data is rewritten: no earlier model lives on in code."""
