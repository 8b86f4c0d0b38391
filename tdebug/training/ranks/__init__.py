"""What the ranks of a job tell each other, with no collective: enough to find a hang, or replicas that differ."""
