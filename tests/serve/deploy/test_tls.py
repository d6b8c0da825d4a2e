"""TLS on the API's port, and a path prefix."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from mercury_engines import MercuryError
from mercury_serve.config import Settings
from mercury_serve.deploy.process import free_port
from mercury_serve.deploy.tls import server_context
from tests.support.checkpoints import EOS
from tests.support.servers import HELLO, Endpoint, eventually, loopback_only, mercury_serve

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="certificates need openssl")


def certificate(folder, name):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return files


def client_of(port, authority, own=None):
    context = ssl.create_default_context(cafile=authority)
    if own:
        context.load_cert_chain(*own)
    return httpx.Client(
        base_url=f"https://127.0.0.1:{port}", verify=context, timeout=120, trust_env=False
    )


@pytest.mark.parametrize(
    "mode", ["--lite", pytest.param("--no-lite", marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_only_a_client_with_a_certificate_is_served_and_never_in_plain_text(
    converted, tmp_path, mode
):
    (crt, key), own = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    flags = [
        "--ssl-certfile",
        crt,
        "--ssl-keyfile",
        key,
        "--ssl-ca-certs",
        own[0],
        "--ssl-cert-reqs",
        2,
    ]
    with loopback_only():
        server = Endpoint(port := free_port())
        server.http = client_of(port, crt, own)
        with mercury_serve(converted, mode, "--root-path", "/llm", *flags, endpoint=server):
            assert (
                server.post("/llm/v1/chat/completions", messages=HELLO, max_tokens=1).status_code
                == 200
            )
            assert Endpoint(port).health() is None
            with pytest.raises(httpx.TransportError):
                client_of(port, crt).get("/health")
            if mode == "--lite":
                old = server.http
                certificate(tmp_path, "server")
                server.http = client_of(port, crt, own)
                eventually(lambda: server.health() == 200)
                assert old.get("/health").status_code == 200


def test_files_that_cannot_be_used_are_named(tmp_path):
    (crt, _), (_, other_key) = certificate(tmp_path, "a"), certificate(tmp_path, "b")
    with pytest.raises(MercuryError, match=r"b\.key for TLS: .* must belong to the certificate"):
        server_context(Settings(ssl_certfile=crt, ssl_keyfile=other_key))
    with pytest.raises(MercuryError, match="missing for TLS: No such file"):
        server_context(Settings(ssl_certfile=tmp_path / "missing"))


def test_routes_answer_with_and_without_the_prefix(serve_script):
    server, _ = serve_script([97, EOS], root_path="/team/llm/")
    for prefix in ("", "/team/llm"):
        assert server.post(f"{prefix}/v1/chat/completions", messages=HELLO).status_code == 200
        assert server.http.get(f"{prefix}/v1/chat/completions/models").json()["data"]
        assert server.post(f"{prefix}/v1/messages").json()["type"] == "error"
    assert server.http.get("/team/llm").headers["location"] == "/team/llm/"
    assert server.http.get("/team/llmx/health").status_code == 404
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/team/llm"}]
