"""The sampler that every decoding method and drafter shares."""
