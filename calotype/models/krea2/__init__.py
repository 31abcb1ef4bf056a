"""Krea 2, Raw and Turbo."""
