"""Decides which rank reads which rows, and when. Everything here is a pure function."""
