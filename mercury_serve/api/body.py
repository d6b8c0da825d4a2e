"""Reads a body within a limit of size."""

from starlette.requests import Request

from mercury_serve.protocol.errors import ApiError


async def read_body(request: Request, max_bytes: int) -> bytearray:
    too_large = ApiError(413, f"the body is larger than {max_bytes} bytes", "request_too_large")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return body
