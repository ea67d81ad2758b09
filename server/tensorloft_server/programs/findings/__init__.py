"""Findings: each checkpoint of a trial is measured once, and the figures are judged."""
