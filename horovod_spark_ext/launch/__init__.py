"""Runs one function in several processes, and brings back their output, results and errors."""
