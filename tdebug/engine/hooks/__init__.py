"""Where torch calls tdebug: modules, ops, backward and optimizers."""
