"""Fits that meet several faults each, all drawn from a seed."""
