"""The HTTP front end, like vLLM's API server. It needs a model's tokenizer, but not its weights.

A completion request passes through these modules in order:

1. `middleware` gives it an id, and `routes` checks its key (`auth`) and parses its body.
2. `request_builder` tokenises it, and makes one `ReplicaRequest` for each choice. `rate_limiter` admits them.
3. `request_group` runs those on a replica. Under Ray, `failover` moves them if their replica is lost.
4. `choice` turns each `ReplicaOutput` into a `ChoiceDelta`, and `http_response` sends that to the caller,
   in the shape that `responses`, `responses_api`, `messages_api` or `decisions` gives it.
"""
