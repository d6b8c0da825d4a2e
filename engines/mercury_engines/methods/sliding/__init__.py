"""How a model from `mercury convert --method block` denoises: in a block that slides, and edits as it goes."""
