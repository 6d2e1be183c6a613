"""Conversions that several adapters need."""
