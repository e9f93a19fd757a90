"""From a step's hidden states to its result: tokens, log-probabilities and beam candidates."""
