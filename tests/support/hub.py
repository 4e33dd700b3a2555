"""A loopback Hub, with which the real client libraries can create, upload, list and download."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatch
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.servers import Handler, serve_on_loopback

USER_NAME = "me"
LFS_SUFFIXES = (".parquet", ".safetensors", ".tar", ".arrow")
REPO_ROUTE = re.compile(r"/(api/)?(?:(dataset|model)s/)?([^/]+/[^/]+?)(?:\.git)?(?:/(.*))?")


@dataclass
class Commit:
    files: dict
    title: str
    parent: str | None


@dataclass
class Repo:
    private: bool
    gated: str | bool = False
    history: dict = field(default_factory=dict)  # The commits of all refs, by hash.
    refs: dict = field(default_factory=dict)  # The newest commit of each ref.

    def create_commit(self, files, title="", ref="refs/heads/main"):
        sha = hashlib.sha1(repr((len(self.history), files)).encode()).hexdigest()
        self.history[sha] = Commit(files, title, self.refs.get(ref))
        self.refs[ref] = sha
        return sha

    @property
    def head(self):
        return self.refs["refs/heads/main"]

    @property
    def files(self):
        return self.history[self.head].files


@dataclass
class RepoRequest:
    repo: Repo
    repo_id: str
    sha: str
    path: str
    query: str
    body: bytes

    @property
    def files(self):
        return self.repo.history[self.sha].files


class Hub:
    def __init__(self):
        self.url = None
        self.repos = {}  # By repository type and id.
        self.objects = {}  # LFS content, by hash.
        self.received = []  # The body of each request.
        self.endpoints = {}  # Fixed JSON replies, by URL path.
        self.max_commit_count = None  # A repository with this many commits rejects more.

    def create_repo(self, kind, name, private, files=None):
        self.repos[kind, name] = Repo(private)
        self.repos[kind, name].create_commit(files or {".gitattributes": b""})
        return self.repos[kind, name]

    def serve_requests(self):
        hub = self

        class HubHandler(Handler):
            def do_GET(self):
                url = urlsplit(self.path)
                hub.received.append(body := self.read_body())
                self.send_reply(*hub.handle_request(unquote(url.path), url.query, body))

            do_HEAD = do_POST = do_PUT = do_GET

        return serve_on_loopback(HubHandler)

    def handle_request(self, path, query, body):
        """Return the status, the content and optionally the headers of the reply to a request."""
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._handle_create_repo(json.loads(body))
        if path.startswith("/lfs/"):
            self.objects[path.removeprefix("/lfs/")] = body
            return 200, b""
        if path in self.endpoints:
            return 200, self.endpoints[path]
        match = REPO_ROUTE.fullmatch(path)
        repo = match and self.repos.get((match[2] or "model", match[3]))
        if not repo:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        action, revision, file_path = [*(match[4] or "revision").split("/", 2), "", ""][:3]
        handlers = {
            "commit": self._handle_commit,
            "commits": _list_commits,
            "info": self._authorize_lfs_uploads,
            "paths-info": _describe_paths,
            "preupload": _choose_upload_modes,
            "refs": _list_refs,
            "resolve": _download_file,
            "revision": _describe_revision,
            "settings": _update_settings,
            "tree": _list_tree,
        }
        sha = revision if revision in repo.history else repo.head
        return handlers[action](RepoRequest(repo, match[3], sha, file_path, query, body))

    def _handle_create_repo(self, options):
        kind = options.get("type") or "model"
        repo_id = f"{options.get('organization') or USER_NAME}/{options['name']}"
        reply = {"url": f"{self.url}/{'datasets/' * (kind == 'dataset')}{repo_id}"}
        if (kind, repo_id) in self.repos:
            return 409, reply
        self.create_repo(
            kind, repo_id, options.get("private") or options.get("visibility") == "private"
        )
        return 200, reply

    def _authorize_lfs_uploads(self, request):
        objects = [
            {**item, "actions": {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}}
            for item in json.loads(request.body)["objects"]
        ]
        return 200, {"objects": objects}

    def _handle_commit(self, request):
        if len(request.repo.history) == self.max_commit_count:
            return 403, {"error": "Storage quota exceeded"}, {"Content-Type": "application/json"}
        files = dict(request.repo.files)
        header, *operations = map(json.loads, request.body.splitlines())
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        sha = request.repo.create_commit(files, header["value"]["summary"])
        return 200, {"commitOid": sha, "commitUrl": f"{self.url}/{request.repo_id}/commit/{sha}"}


def _describe_revision(request):
    return 200, {
        "id": request.repo_id,
        "sha": request.sha,
        "private": request.repo.private,
        "gated": request.repo.gated,
        "siblings": [{"rfilename": path} for path in request.files],
    }


def _update_settings(request):
    request.repo.gated = json.loads(request.body)["gated"]
    return 200, {}


def _list_refs(request):
    groups = {"branches": "heads", "tags": "tags", "converts": "convert", "pullRequests": "pr"}
    return 200, {
        group: [
            {"name": ref.rpartition("/")[2], "ref": ref, "targetCommit": sha}
            for ref, sha in request.repo.refs.items()
            if ref.startswith(f"refs/{prefix}/")
        ]
        for group, prefix in groups.items()
    }


def _list_commits(request):
    details = {"authors": [], "date": "2027-01-01T00:00:00.000Z", "message": ""}
    commits = []
    sha = request.sha
    while sha:
        commits.append({"id": sha, "title": request.repo.history[sha].title, **details})
        sha = request.repo.history[sha].parent
    return 200, commits


def _list_tree(request):
    prefix = f"{request.path}/" if request.path else ""
    entries = [
        entry for entry in iterate_entries(request.files) if entry["path"].startswith(prefix)
    ]
    if prefix and not entries:
        return 404, {}, {"X-Error-Code": "EntryNotFound"}
    if "recursive=true" in request.query.lower():
        return 200, entries
    return 200, [entry for entry in entries if entry["path"].rpartition("/")[0] == request.path]


def _describe_paths(request):
    paths = parse_qs(request.body.decode())["paths"]
    return 200, [entry for entry in iterate_entries(request.files) if entry["path"] in paths]


def _choose_upload_modes(request):
    options = json.loads(request.body)
    gitignore = options.get("gitIgnore") or request.files.get(".gitignore", b"").decode()
    entries = {entry["path"]: entry for entry in iterate_entries(request.files)}
    files = []
    for path in (file["path"] for file in options["files"]):
        entry = entries.get(path, {})
        files.append(
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in gitignore.split()),
                "oid": entry.get("lfs", entry).get("oid"),
            }
        )
    return 200, {"files": files}


def _download_file(request):
    headers = {"X-Repo-Commit": request.sha}
    if request.path not in request.files:
        return 404, {}, {**headers, "X-Error-Code": "EntryNotFound"}
    content = request.files[request.path]
    return 200, content, {**headers, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}


def iterate_entries(files):
    directories = {path[: match.start()] for path in files for match in re.finditer("/", path)}
    yield from ({"type": "directory", "path": path, "oid": "0"} for path in sorted(directories))
    for path, content in files.items():
        entry = {"type": "file", "path": path, "size": len(content)}
        entry["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        if path.endswith(LFS_SUFFIXES):
            entry["lfs"] = {
                "oid": hashlib.sha256(content).hexdigest(),
                "size": len(content),
                "pointerSize": 130,
            }
        yield entry
