"""Measuring an artifact on real data."""
