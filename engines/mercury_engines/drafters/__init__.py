"""The sources of draft tokens for speculative decoding, each behind the interface in `base.py`."""
