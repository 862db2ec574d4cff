"""A model hub that the real client can download from."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
    """Every repository has the same commits, and every branch is at the last."""

    def __init__(self, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.commits, self.requests = {}, []
        self.intercept = lambda handler: False  # returns True once it has answered
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.client_address[0], self.path))
        if self.server.intercept(self):
            return
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        commit = next((commit for commit in commits if commit in path), list(commits)[-1])
        files = commits[commit]
        if "/resolve/" in path:
            data = files[path.split("/", 5)[5]]
        elif "/tree/" in path:  # like a mirror that has only the files and the model's page
            self.answer(404)
            return
        else:
            listed = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "some/model", "sha": commit, "siblings": listed}).encode()
        self.answer(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, data=b"", headers=()):
        self.send_response(status)
        for header in ({"Content-Length": str(len(data))} | dict(headers)).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)
        return True

    def log_message(self, *_):
        pass
