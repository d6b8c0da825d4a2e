"""`mercury convert`: the two ways to train an autoregressive model, and what they share."""
