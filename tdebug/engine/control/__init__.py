"""Breakpoints, stepping and editing."""
