"""The routes of `/v1/files` and `/v1/batches`. Handlers' names and docstrings appear in `/openapi.json`."""

from collections.abc import AsyncGenerator, Mapping
from functools import partial
from typing import Annotated, Literal

from fastapi import FastAPI, Request
from pydantic import Field
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response, StreamingResponse

from mercury_serve.batch.service.jobs import Jobs
from mercury_serve.batch.service.scheduler import BatchScheduler
from mercury_serve.gateway.apis.table import APIS
from mercury_serve.gateway.app import Shared
from mercury_serve.gateway.routes import read_body
from mercury_serve.offline.rows import Json
from mercury_serve.protocol.body import Body, parse_duration, parse_json
from mercury_serve.protocol.errors import ApiError
from mercury_serve.protocol.queries import invalid_value, is_newest_first, whole_number
from mercury_serve.store.database import off_loop
from mercury_serve.store.files import CHUNK_BYTES, UploadStore

RETENTION_SECONDS = 30 * 86_400
_FORM_BYTES = 16_384  # An upload's form may be this much larger than its file.
_BODY_BYTES = 65_536
_EXPIRY = "expires_after[seconds]"


class Files:
    """The handlers of `/v1/files`."""

    def __init__(self, gateway: Shared) -> None:
        self._uploads, self._owners = UploadStore(gateway.store), gateway.owners
        self._caller, self._catalogue = gateway.auth.caller, gateway.catalogue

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
                message = "file is required, as a file"
                raise ApiError(400, message, "missing_required_parameter", "file")
            if (file.size or 0) > self._max_bytes:
                raise self._too_large()
            if form.get("purpose") != "batch":
                raise invalid_value('purpose must be "batch"', "purpose")
            seconds = whole_number(form.get(_EXPIRY), _EXPIRY, RETENTION_SECONDS, RETENTION_SECONDS)
            label = "".join(filter(str.isprintable, file.filename or ""))[-255:] or "upload"
            content = iter(partial(file.file.read, CHUNK_BYTES), b"")
            owner = await off_loop(partial(self._owners.of, key, will_write=True))
            return await off_loop(self._uploads.add, owner, label, "batch", content, seconds)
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
            raise invalid_value("the body must be multipart/form-data")
        try:
            parser = MultiPartParser(request.headers, limited(), max_files=1, max_fields=16)
            return await parser.parse()
        except (MultiPartException, FormParserError) as error:
            raise invalid_value(f"the form cannot be read: {error}") from None
        except OSError:
            raise ApiError(507, "there is no room for the upload", "storage_full") from None

    def _too_large(self) -> ApiError:
        message = f"a file may have {self._max_bytes} bytes at most"
        return ApiError(413, message, "file_too_large", "file")

    # These handlers block on the store, so they are plain functions, which FastAPI runs on threads.
    def _list_files(self, request: Request) -> Json:
        owner, query = self._owners.of(self._caller(request)), request.query_params
        limit = whole_number(query.get("limit"), "limit", 10_000, 10_000)
        purpose = query.get("purpose")
        purpose = purpose and purpose.replace("\0", "?")
        return self._uploads.list(owner, purpose, query.get("after"), limit, is_newest_first(query))

    def _file(self, file_id: str, request: Request) -> Json:
        return self._uploads.get(self._owners.of(self._caller(request)), file_id)

    def _delete_file(self, file_id: str, request: Request) -> Json:
        self._uploads.discard(self._file(file_id, request)["id"])
        return {"id": file_id, "object": "file", "deleted": True}

    def _content(self, file_id: str, request: Request) -> Response:
        size = self._file(file_id, request)["bytes"]
        headers = {
            "Content-Length": str(size),
            "Content-Disposition": f'attachment; filename="{file_id}.jsonl"',
            "X-Content-Type-Options": "nosniff",
        }
        content = self._uploads.content(file_id, size)
        return StreamingResponse(content, headers=headers, media_type="application/octet-stream")


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=RETENTION_SECONDS)


class NewBatch(Body):
    input_file_id: str
    endpoint: str
    completion_window: str = Field(max_length=32)
    metadata: (
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None
    ) = Field(None, max_length=16)
    output_expires_after: Expiry = Expiry(seconds=RETENTION_SECONDS)


class Batches:
    """The handlers of `/v1/batches`, with the files that they read and the scheduler that runs their jobs."""

    bodies: Mapping[str, type[Body]] = {"/v1/batches": NewBatch}

    def __init__(self, gateway: Shared) -> None:
        self._jobs, self._uploads = Jobs(gateway.store), UploadStore(gateway.store)
        self._caller, self._catalogue = gateway.auth.caller, gateway.catalogue
        self._files, self._scheduler = Files(gateway), BatchScheduler(gateway)
        self._owners = gateway.owners

    async def run(self) -> None:
        await self._scheduler.run()

    def add_to(self, app: FastAPI) -> None:
        self._files.add_to(app)
        app.post("/v1/batches")(self._create_batch)
        app.get("/v1/batches")(self._list_batches)
        app.get("/v1/batches/{batch_id}")(self._batch)
        app.post("/v1/batches/{batch_id}/cancel")(self._cancel_batch)

    async def _create_batch(self, request: Request) -> Json:
        key = self._caller(request)
        new = NewBatch.parse(parse_json(await read_body(request, _BODY_BYTES)))
        owner = await off_loop(self._owners.of, key)
        if new.endpoint not in APIS:
            raise invalid_value(f"endpoint must be {' or '.join(APIS)}", "endpoint")
        if not 1 <= (seconds := parse_duration(new.completion_window) or 0) <= RETENTION_SECONDS:
            message = "completion_window must be a duration such as 24h, from 1s to 30d"
            raise invalid_value(message, "completion_window")
        file = await off_loop(self._uploads.get, owner, new.input_file_id, "input_file_id")
        if file["purpose"] != "batch":
            raise invalid_value('the input file\'s purpose must be "batch"', "input_file_id")
        fields = new.model_dump(exclude={"output_expires_after"})
        batch = await off_loop(
            self._jobs.create,
            owner,
            key.name if key else None,
            self._catalogue.visible(key),
            fields,
            seconds,
            new.output_expires_after.seconds,
        )
        self._scheduler.wake()
        return batch

    def _list_batches(self, request: Request) -> Json:
        owner, query = self._owners.of(self._caller(request)), request.query_params
        limit = whole_number(query.get("limit"), "limit", 20, 100)
        return self._jobs.list(owner, query.get("after"), limit)

    def _batch(self, batch_id: str, request: Request) -> Json:
        return self._jobs.get(self._owners.of(self._caller(request)), batch_id)

    def _cancel_batch(self, batch_id: str, request: Request) -> Json:
        return self._jobs.cancel(self._owners.of(self._caller(request)), batch_id)
