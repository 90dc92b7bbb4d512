"""What the hub's refusals become, against a small server that answers as the hub does."""

import http.server
import threading

import pytest

ANSWERS = {"gated": (401, "GatedRepo"), "private": (401, ""), "old": (404, "RevisionNotFound")}


@pytest.fixture(scope="module")
def hub():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            found = (answer for name, answer in ANSWERS.items() if f"/{name}" in self.path)
            status, code = next(found, (404, ""))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "advice", "revision"),
    [
        ("owner/gated", "Accept the terms on the page of owner/gated, and log in", "main"),
        ("owner/private", "private or gated (401). Check the name, or log in", "main"),
        ("owner/old@v1.0", "no branch, tag or commit v1.0", "v1.0"),
    ],
)
def test_a_refusal_says_what_to_do(run, hub, tmp_path, model, advice, revision):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    done = run("-m", "polymp", "eval", "--model", model, "--text", "ab", code=2, **settings)
    assert advice in done.stderr
    assert hub.paths[-1].startswith(f"/api/models/{model.partition('@')[0]}/revision/{revision}")
