"""One running copy of a model, like vLLM's engine core together with its output processor.

`async_engine` takes a `ReplicaRequest` on the event loop. `engine_thread` admits it and runs the step loop, and
`request_state` detokenises each `StepOutput` into the `ReplicaOutput`s that go back to the gateway.
"""
