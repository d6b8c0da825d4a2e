"""The text that `mercury convert --method block` trains on."""
