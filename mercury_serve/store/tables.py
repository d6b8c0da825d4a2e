"""The store's tables. A change to them needs a new format version, and a step in `migrations.py`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)

FORMAT_VERSION = 3

metadata = MetaData()
versions = Table("mercury_version", metadata, Column("format_version", Integer, nullable=False))
owners = Table(
    "mercury_owners",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("tenant", String(64), nullable=False, index=True),
    Column("deployment", Text, nullable=False),  # The `deployment_id` that last served it, if any.
    Column("digests", JSON, nullable=False),  # The digests of the tenant's keys there.
)
files = Table(
    "mercury_files",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("expires", Double, index=True),
    Column("filename", Text, nullable=False),
    Column("purpose", String(32), nullable=False),
    Column("bytes", BigInteger),  # Null hides a file that is incomplete or deleted.
)
chunks = Table(
    "mercury_chunks",
    metadata,
    Column("file", String(64), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
jobs = Table(
    "mercury_jobs",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False, index=True),
    Column("created", Double, nullable=False),
    Column("expires", Double, nullable=False),
    Column("status", String(16), nullable=False, index=True),
    Column("models", JSON, nullable=False),  # The models that its owner could use at creation.
    Column("output_seconds", Integer),
    Column("fields", JSON, nullable=False),  # The rest of OpenAI's batch object.
    Column("is_staged", Boolean, nullable=False, default=False),
    *(
        Column(name, BigInteger, nullable=False, default=0)
        for name in (
            "total",
            "completed",
            "failed",
            "input_tokens",
            "cached_tokens",
            "output_tokens",
            "reasoning_tokens",
        )
    ),
    Column("holder", String(64)),
    Column("held_until", Double, nullable=False, default=0.0),
    Column("key_name", String(64)),  # The key that created the job.
    Column("losses", Integer, nullable=False, server_default="0"),  # Consecutive holders that died.
)
rows = Table(
    "mercury_rows",
    metadata,
    Column("job", String(64), primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("custom_id", Text),
    Column("place", String(48), nullable=False),  # The sort key that gives the order of work.
    Column("request", Text),
    Column("outcome", Text),
    Index("mercury_rows_in_order", "job", "place"),
)
# A row is one turn: only what its request added to the conversation. The three texts are JSON.
responses = Table(
    "mercury_responses",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("owner", String(64), nullable=False),
    Column("expires", Double, nullable=False, index=True),
    Column("parent", String(64)),
    Column("bytes", BigInteger, nullable=False, server_default="0"),
    Column("input", Text, nullable=False, server_default=""),
    Column("output", Text, nullable=False, server_default=""),  # The items, without logprobs.
    Column("details", Text, nullable=False),  # The rest of the response, and those logprobs.
)
response_bytes = Table(
    "mercury_response_bytes",
    metadata,
    Column("owner", String(64), primary_key=True),
    Column("bytes", BigInteger, nullable=False),
)
