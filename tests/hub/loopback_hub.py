"""As much of the Hugging Face Hub as the real client needs, on 127.0.0.1."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import ModelCard

USER, TOKEN, READ_TOKEN = "alice", "hf_write", "hf_read"
NAMESPACES = (USER, "lab")
REPO = r"([^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool = False
    commits: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"0" * 40: {}})

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    @property
    def pushes(self):
        return len(self.commits) - 1

    def commit(self, files):
        self.commits[hashlib.sha1(repr((self.head, files)).encode()).hexdigest()] = files


class Refusal(Exception):
    def __init__(self, status, code="", headers=None):
        self.status, self.headers = status, {"X-Error-Code": code, "X-Error-Message": code, **(headers or {})}


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.broken = None
        """Requests whose path holds this get a 500."""
        self.hangs_up = False
        self.cuts = 0
        """So many downloads of weights stop halfway."""


class Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.hangs_up:
            return
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": self.validate,
            f"/api/models/{REPO}/auth-check/write": self.may_write,
            f"/api/models/{REPO}/preupload/main": self.preupload,
            f"/api/models/{REPO}/commit/main": self.commit,
            f"/api/models/{REPO}(?:/revision/([^/]+))?": self.info,
            f"/{REPO}.git/info/lfs/objects/batch": self.batch,
            "/blobs/(.+)": self.store,
            f"/{REPO}/resolve/([^/]+)/(.+)": self.resolve,
        }
        try:
            if hub.broken and hub.broken in path:
                raise Refusal(500)
            if self.token not in ("", TOKEN, READ_TOKEN):
                raise Refusal(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, path):
                    return route(*match.groups())
            raise Refusal(404, "EntryNotFound")
        except Refusal as refusal:
            self.reply({}, refusal.status, refusal.headers)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None, cut=False):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def find(self, name, write=False):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.token):
            raise Refusal(404 if self.token else 401, "RepoNotFound")
        if write:
            self.require_writer(name)
        return repo

    def require_writer(self, name):
        if self.token != TOKEN or name.partition("/")[0] not in NAMESPACES:
            raise Refusal(403, "no write access")

    def snapshot(self, name, revision):
        repo = self.find(name)
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit, repo.commits[commit]

    def create(self):
        wanted = json.loads(self.body)
        name = f"{wanted['organization'] or USER}/{wanted['name']}"
        self.require_writer(name)
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(wanted.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def validate(self):
        ModelCard(json.loads(self.body)["content"])
        self.reply({})

    def may_write(self, name):
        self.find(name, write=True)
        self.reply({})

    def info(self, name, revision):
        commit, files = self.snapshot(name, revision)
        siblings = [{"rfilename": path} for path in files]
        self.reply({"id": name, "sha": commit, "private": self.find(name).private, "siblings": siblings})

    def preupload(self, name):
        self.find(name, write=True)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply(
            {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        )

    def batch(self, name):
        self.find(name, write=True)
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.reply({"objects": objects})

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400)
        self.server.blobs[oid] = self.body
        self.reply({})

    def commit(self, name):
        repo = self.find(name, write=True)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.head}", "commitOid": repo.head})

    def resolve(self, name, revision, path):
        commit, files = self.snapshot(name, revision)
        if path not in files:
            raise Refusal(404, "EntryNotFound", {"X-Repo-Commit": commit})
        cut = self.command == "GET" and path.endswith(".safetensors") and self.server.cuts > 0
        self.server.cuts -= cut
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[path]).hexdigest()}"'}
        self.reply(files[path], headers=headers, cut=cut)
