"""The log of a run: calls, values, the autograd graph and its gradients. It installs no hooks."""
