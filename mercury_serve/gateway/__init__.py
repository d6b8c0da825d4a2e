"""The HTTP front end, like vLLM's API server. It needs a model's tokenizer, but not its weights.

A request passes through these modules in order:

1. `middleware` gives it an id, and `routes` checks its key and finds its API in `apis/table.py`.
2. That API's `Handler` parses and tokenises it, and makes a `ReplicaRequest` for each choice.
3. `core/rate_limiter` admits those, and `core/request_group` runs them. Under Ray, `failover` moves them
   if their replica is lost.
4. An `OutputReader` turns each `ReplicaOutput` into a `ChoiceDelta`, and `http_response` sends that to the
   caller, in the shape that the API's `Reply` gives it.

Imports point one way: this folder, then `apis`, then `generation`, then `core`.
"""
