"""`/v1/files`"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial

from fastapi import FastAPI, Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response, StreamingResponse

from mercury_serve.api.catalogue import Catalogue
from mercury_serve.batch.rows import Json
from mercury_serve.batch.service.owners import Owners
from mercury_serve.batch.service.shelf import CHUNK_BYTES, Shelf
from mercury_serve.batch.service.store import Store
from mercury_serve.protocol.access import Key
from mercury_serve.protocol.errors import ApiError

Caller = Callable[[Request], Key | None]

KEPT_SECONDS = 30 * 86_400
_FORM_BYTES = 16_384  # Beside the file.
_EXPIRY = "expires_after[seconds]"


def whole_number(text: object, name: str, default: int, most: int) -> int:
    if text is None:
        return default
    if not (
        isinstance(text, str)
        and text.isascii()
        and text.isdecimal()
        and len(text) < 12
        and 1 <= int(text) <= most
    ):
        raise ApiError(
            400, f"{name} must be a whole number from 1 to {most}", "invalid_value", name
        )
    return int(text)


class Files:
    def __init__(self, store: Store, caller: Caller, owners: Owners, catalogue: Catalogue) -> None:
        self._shelf, self._caller, self._catalogue = Shelf(store), caller, catalogue
        self._owners = owners

    @property
    def _max_bytes(self) -> int:
        return self._catalogue.settings.max_file_bytes

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/files")(self._upload)
        app.get("/v1/files")(self._list_files)
        app.get("/v1/files/{file_id}")(self._file)
        app.delete("/v1/files/{file_id}")(self._delete_file)
        app.get("/v1/files/{file_id}/content")(self._content)

    async def _upload(self, request: Request) -> Json:
        key, form = self._caller(request), await self._form(request)
        try:
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise ApiError(
                    400, "file is required, as a file", "missing_required_parameter", "file"
                )
            if (file.size or 0) > self._max_bytes:
                raise self._too_large()
            if form.get("purpose") != "batch":
                raise ApiError(400, 'purpose must be "batch"', "invalid_value", "purpose")
            seconds = whole_number(form.get(_EXPIRY), _EXPIRY, KEPT_SECONDS, KEPT_SECONDS)
            label = "".join(filter(str.isprintable, file.filename or ""))[-255:] or "upload"
            content = iter(partial(file.file.read, CHUNK_BYTES), b"")
            owner = await asyncio.to_thread(self._owners.of, key, will_write=True)
            return await asyncio.to_thread(self._shelf.add, owner, label, "batch", content, seconds)
        finally:
            await form.close()

    async def _form(self, request: Request) -> FormData:
        async def limited() -> AsyncGenerator[bytes, None]:
            size = 0
            async for chunk in request.stream():
                if (size := size + len(chunk)) > self._max_bytes + _FORM_BYTES:
                    raise self._too_large()
                yield chunk

        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise ApiError(400, "the body must be multipart/form-data", "invalid_value")
        try:
            return await MultiPartParser(
                request.headers, limited(), max_files=1, max_fields=16
            ).parse()
        except (MultiPartException, FormParserError) as error:
            raise ApiError(400, f"the form cannot be read: {error}", "invalid_value") from None
        except OSError:
            raise ApiError(507, "there is no room for the upload", "storage_full") from None

    def _too_large(self) -> ApiError:
        return ApiError(
            413, f"a file may have {self._max_bytes} bytes at most", "file_too_large", "file"
        )

    # The rest block on the store, so they are plain functions, which FastAPI runs on threads.
    def _list_files(self, request: Request) -> Json:
        owner, query = self._owners.of(self._caller(request)), request.query_params
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise ApiError(400, "order must be asc or desc", "invalid_value", "order")
        limit = whole_number(query.get("limit"), "limit", 10_000, 10_000)
        purpose = query.get("purpose")
        return self._shelf.list(
            owner,
            purpose and purpose.replace("\0", "?"),
            query.get("after"),
            limit,
            order == "desc",
        )

    def _file(self, file_id: str, request: Request) -> Json:
        return self._shelf.get(self._owners.of(self._caller(request)), file_id)

    def _delete_file(self, file_id: str, request: Request) -> Json:
        self._shelf.discard(self._file(file_id, request)["id"])
        return {"id": file_id, "object": "file", "deleted": True}

    def _content(self, file_id: str, request: Request) -> Response:
        size = self._file(file_id, request)["bytes"]
        headers = {
            "Content-Length": str(size),
            "Content-Disposition": f'attachment; filename="{file_id}.jsonl"',
            "X-Content-Type-Options": "nosniff",
        }
        return StreamingResponse(
            self._shelf.content(file_id, size),
            headers=headers,
            media_type="application/octet-stream",
        )
