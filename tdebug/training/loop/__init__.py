"""Observers that gather the evidence for the rules in `diagnosis.rules.loop`."""
