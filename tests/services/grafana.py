"""A stand-in for the folder, dashboard and annotation routes of Grafana's HTTP API."""

import http.server
import json
import threading
import uuid
from urllib.parse import parse_qs, urlsplit

from kvwatch.lab.process import HOST

TOKEN = "a-service-accounts-token"
_ROOT = "/grafana"


class Grafana(http.server.ThreadingHTTPServer):
    """A context manager. It is served under a sub-path."""

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}{_ROOT}"
        self.authorizations = {f"Bearer {TOKEN}"}
        self.folders, self.dashboards, self.annotations = [], {}, []
        # Given, this status and body answer every request.
        self.mishap = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_folders(self, _query):
        return 200, self.folders

    def post_folders(self, body):
        folder = {"uid": body.get("uid") or uuid.uuid4().hex, "title": body["title"]}
        if any(folder["uid"] == other["uid"] for other in self.folders):
            return 409, {"message": "a folder with the same uid already exists"}
        self.folders.append(folder)
        return 200, folder

    def post_dashboards_db(self, body):
        uid = body["dashboard"]["uid"]
        if body["dashboard"].get("id") or body["folderUid"] not in (f["uid"] for f in self.folders):
            return 400, {"message": "no such dashboard or folder"}
        if uid in self.dashboards and not body.get("overwrite"):
            return 412, {"message": "The dashboard has been changed by someone else"}
        self.dashboards[uid] = body
        return 200, {"uid": uid, "url": f"{_ROOT}/d/{uid}/slug", "status": "success"}

    def get_annotations(self, query):
        start, end = int(query["from"][0]), int(query["to"][0])
        tagged = (note for note in self.annotations if {*query["tags"]} <= {*note["tags"]})
        return 200, [note for note in tagged if note["time"] <= end and note["timeEnd"] >= start]

    def post_annotations(self, body):
        self.annotations.append(body)
        return 200, {"message": "Annotation added", "id": len(self.annotations)}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = url.path.removeprefix(f"{_ROOT}/api").replace("/", "_")
        route = getattr(server, self.command.lower() + name, lambda _: (404, {}))
        if self.headers["Authorization"] not in server.authorizations:
            status, answer = 401, {"message": "Unauthorized"}
        else:
            status, answer = server.mishap or route(
                json.loads(content) if content else parse_qs(url.query)
            )
        body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/html" if isinstance(answer, str) else "application/json"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
