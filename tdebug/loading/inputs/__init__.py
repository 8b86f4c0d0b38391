"""Makes the inputs: from -i, from the examples that come with the model, or by guessing."""
