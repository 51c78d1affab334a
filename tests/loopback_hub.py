"""A Hub on 127.0.0.1 for the real `huggingface_hub` client: repos, commits, LFS, tokens, collections, jobs, faults.

    with LoopbackHub() as hub, hub.connected(tmp_path / "hf", token=WRITE_TOKEN):
        hub.add("acme/model", folder)
        AutoModelForCausalLM.from_pretrained("acme/model")

`connected` points this process at the hub, and its children too, through the environment.
"""

import base64
import gc
import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from math import prod
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import yaml
from huggingface_hub import HfApi, constants

USER = "operator"
WRITE_TOKEN = "hf_" + "W" * 34
READ_TOKEN = "hf_" + "R" * 34
_DATE = "2026-01-01T00:00:00.000Z"
_LFS = (".safetensors", ".png", ".parquet", ".bin")
_API = r"/api/(?P<kind>model|dataset|space)s/(?P<id>[^/]+/[^/]+)"
_WEB = r"/(?:(?P<kind>dataset|space)s/)?(?P<id>[^/]+/[^/]+?)"
_ROUTES, _COMMITS = [], count()


def route(methods, pattern):
    def register(handler):
        _ROUTES.append((methods.split(), re.compile(pattern), handler))
        return handler

    return register


class Reply(Exception):
    """Returned by a route, or raised for an error."""

    def __init__(self, status, body=None, headers=None):
        self.status, self.headers = status, headers or {}
        self.body = body if isinstance(body, bytes) else json.dumps(body or {}).encode()


def refusal(status, message, code=None, headers=None):
    named = {"X-Error-Code": code} if code else {}
    return Reply(status, {"error": message}, {"X-Error-Message": message, **named, **(headers or {})})


@dataclass
class Repo:
    id: str
    kind: str = "model"
    private: bool = False
    gated: bool | str = False  # then only `readers` and the owner may download
    readers: tuple = ()  # users besides the owner who may read a private or gated repo
    info: dict = field(default_factory=dict)  # replaces fields of the API's description
    commits: dict = field(default_factory=dict)  # sha -> {path: bytes}, oldest first
    tags: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)

    @property
    def sha(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.sha]

    def commit(self, changes):
        """`changes` maps paths to bytes, text, or `None` to delete."""
        files = {**(self.files if self.commits else {}), **changes}
        sha = hashlib.sha1(b"%d" % next(_COMMITS)).hexdigest()
        self.commits[sha] = {k: v.encode() if isinstance(v, str) else v for k, v in files.items() if v is not None}
        return sha

    def resolve(self, revision):
        sha = self.sha if revision in (None, "main") else self.tags.get(revision, revision)
        if sha not in self.commits:
            raise refusal(404, "Invalid rev id", "RevisionNotFound")
        return sha

    def describe(self, sha, blobs=False):
        """As on the Hub, `config` is only an excerpt of config.json."""
        files = self.commits[sha]
        front = re.match(rb"---\n(.*?)\n---", files.get("README.md", b""), re.DOTALL)
        config = json.loads(files.get("config.json", b"{}"))
        counts = Counter()
        for data in (data for name, data in files.items() if name.endswith(".safetensors") and len(data) > 8):
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            for tensor in (tensor for name, tensor in header.items() if name != "__metadata__"):
                counts[tensor["dtype"]] += prod(tensor["shape"])
        excerpt = ("architectures", "model_type", "auto_map", "quantization_config")
        return {
            "id": self.id,
            "author": self.id.split("/")[0],
            "sha": sha,
            "private": self.private,
            "gated": self.gated,
            "disabled": False,
            "createdAt": _DATE,
            "lastModified": _DATE,
            "tags": [],
            "cardData": yaml.safe_load(front[1]) if front else None,
            "config": {key: config[key] for key in excerpt if key in config},
            "safetensors": {"parameters": counts, "total": counts.total()} if counts else None,
            "siblings": [{"rfilename": name, **(_blob(name, data) if blobs else {})} for name, data in files.items()],
            **self.info,
        }


def _git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _etag(name, data):
    return hashlib.sha256(data).hexdigest() if name.endswith(_LFS) else _git_id(data)


def _blob(name, data):
    blob = {"size": len(data), "blobId": _git_id(data), "oid": _git_id(data), "type": "file", "path": name}
    if name.endswith(_LFS):
        digest = _etag(name, data)
        blob["lfs"] = {"size": len(data), "sha256": digest, "oid": digest, "pointerSize": 134}
    return blob


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    token: str | None
    sent: int = 0  # bytes in the reply's body

    def __str__(self):
        return f"{self.method} {self.path}"

    def json(self):
        return json.loads(self.body)


@dataclass
class Fault:
    pattern: str
    effect: object
    times: float
    skip: int
    after: bool


class LoopbackHub:
    def __init__(self):
        self.repos, self.collections, self.jobs, self.requests = {}, {}, [], []
        self.tokens = {WRITE_TOKEN: (USER, "write"), READ_TOKEN: (USER, "read")}
        self.page_size, self.reset_seconds = 1000, 0  # the latter is the wait that a 429 asks for
        self.run_job = lambda job: ""  # called with a job's specification; gives its log
        self._faults, self._uploads, self._lock = [], {}, threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, id, *sources, kind="model", **settings):
        """Commit folders and `{path: content}` mappings to a repo, made if need be. `settings` are `Repo`'s fields."""
        repo = self.repos.setdefault((kind, id.lower()), Repo(id, kind))
        vars(repo).update(settings)
        changes = {}
        for source in sources:
            paths = () if isinstance(source, dict) else (path for path in Path(source).rglob("*") if path.is_file())
            changes |= source if isinstance(source, dict) else {}
            changes |= {path.relative_to(source).as_posix(): path.read_bytes() for path in paths}
        repo.commit(changes)
        return repo

    def repo(self, id, kind="model"):
        return self.repos.get((kind, id.lower()))

    def fault(self, pattern, effect, times=1, skip=0, after=False):
        """Disturb requests whose "METHOD /path" matches, `times` times after letting `skip` pass.

        `effect` is a status, "drop" (close the connection), or a function of the request that returns one of those or
        `None` to go on. With `after`, the request takes effect first and only its reply is disturbed.
        """
        self._faults.append(Fault(pattern, effect, times, skip, after))

    def heal(self):
        self._faults.clear()

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, str(request))]

    def env(self, home, token=None):
        """The variables that point a new process here, with its cache in `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home) / "hub"),
            "HF_TOKEN": token or "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    @contextmanager
    def connected(self, home, token=None):
        """The client reads its settings at import, so they are replaced where it keeps them."""
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home) / "hub"),
            "HF_TOKEN_PATH": str(Path(home) / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with ExitStack() as stack:
            stack.callback(_redirect_clients, self.url, constants.ENDPOINT)
            _redirect_clients(constants.ENDPOINT, self.url)
            stack.enter_context(mock.patch.multiple(constants, **settings))
            stack.enter_context(mock.patch.dict(os.environ, self.env(home, token)))
            yield self

    def answer(self, request):
        """A `Reply`, or "drop"."""
        self.requests.append(request)
        if disturbed := self._disturb(request, after=False):
            return disturbed
        with self._lock:
            try:
                reply = self._dispatch(request)
            except Reply as refused:
                reply = refused
        return self._disturb(request, after=True) or reply

    def _disturb(self, request, after):
        with self._lock:
            matching = (f for f in self._faults if f.after == after and f.times and re.search(f.pattern, str(request)))
            if (fault := next(matching, None)) is None:
                return None
            if fault.skip:
                fault.skip -= 1
                return None
            fault.times -= 1
        effect = fault.effect(request) if callable(fault.effect) else fault.effect
        limit = {
            "RateLimit": f'"api";r=0;t={self.reset_seconds}',
            "RateLimit-Policy": '"fixed window";"api";q=500;w=300',
        }
        if isinstance(effect, int):
            return refusal(effect, "Injected fault", headers=limit if effect == 429 else None)
        return effect if effect == "drop" else None

    def _dispatch(self, request):
        for methods, pattern, handler in _ROUTES:
            if request.method in methods and (match := pattern.fullmatch(request.path)):
                parts = {name: part and unquote(part) for name, part in match.groupdict().items()}
                if "id" in parts:
                    parts["repo"] = self._visible(request, parts.pop("kind") or "model", parts.pop("id"))
                reply = handler(self, request, **parts)
                return reply if isinstance(reply, Reply) else Reply(200, json.dumps(reply).encode())
        raise refusal(404, "No such route")

    def _user(self, request):
        return self.tokens.get(request.token, (None, None))[0]

    def _may_read(self, request, repo):
        return self._user(request) in (repo.id.split("/")[0], *repo.readers)

    def _visible(self, request, kind, id):
        repo = self.repo(id, kind)
        if repo is None or (repo.private and not self._may_read(request, repo)):
            raise refusal(404 if self._user(request) else 401, "Repository not found", "RepoNotFound")
        return repo

    def _require_writer(self, request, name):
        if self._user(request) is None:
            raise refusal(401, "Invalid credentials in Authorization header")
        if self.tokens[request.token] != (name.split("/")[0], "write"):
            raise refusal(403, "You don't have the rights to write under this namespace")

    @route("GET", "/api/whoami-v2")
    def _whoami(self, request):
        if self._user(request) is None:
            raise refusal(401, "Invalid credentials in Authorization header")
        name, role = self.tokens[request.token]
        return {"type": "user", "name": name, "orgs": [], "auth": {"accessToken": {"role": role}}}

    @route("GET", "/api/models")
    def _list(self, request):
        (author,), (start,) = request.query.get("author", [None]), request.query.get("cursor", [0])
        models = [
            repo
            for repo in reversed(self.repos.values())  # newest first
            if repo.kind == "model" and author in (None, repo.id.split("/")[0])
            if not repo.private or self._may_read(request, repo)
        ]
        stop, kept = int(start) + self.page_size, {"id", *request.query.get("expand", ["private", "tags"])}
        page = [{k: v for k, v in repo.describe(repo.sha).items() if k in kept} for repo in models[int(start) : stop]]
        link = f'<{self.url}/api/models?{urlencode({**request.query, "cursor": stop}, doseq=True)}>; rel="next"'
        return Reply(200, json.dumps(page).encode(), {"Link": link} if stop < len(models) else {})

    @route("GET", _API + "(?:/revision/(?P<revision>.+))?")
    def _info(self, request, repo, revision):
        return repo.describe(repo.resolve(revision), "blobs" in request.query)

    @route("GET", _API + "/auth-check(?P<write>/write)?")
    def _auth_check(self, request, repo, write):
        if write:
            self._require_writer(request, repo.id)
        self._require_access(request, repo)

    def _require_access(self, request, repo):
        if repo.gated and not self._may_read(request, repo):
            raise refusal(403 if self._user(request) else 401, "Access to this model is restricted", "GatedRepo")

    @route("GET", _API + "/tree/(?P<revision>[^/]+)(?:/(?P<folder>.*))?")
    def _tree(self, request, repo, revision, folder):
        prefix = f"{folder}/" if folder else ""
        files = {name: data for name, data in repo.commits[repo.resolve(revision)].items() if name.startswith(prefix)}
        if folder and not files:
            raise refusal(404, "Entry not found", "EntryNotFound")
        is_recursive = request.query.get("recursive", [""])[0].lower() == "true"
        return [_blob(name, data) for name, data in files.items() if is_recursive or "/" not in name[len(prefix) :]]

    @route("POST", _API + "/paths-info/(?P<revision>.+)")
    def _paths(self, request, repo, revision):
        files = repo.commits[repo.resolve(revision)]
        return [_blob(name, files[name]) for name in parse_qs(request.body.decode())["paths"] if name in files]

    @route("GET", _API + "/refs")
    def _refs(self, request, repo):
        def refs(kind, named):
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": sha} for name, sha in named.items()]

        return {"branches": refs("heads", {"main": repo.sha}), "tags": refs("tags", repo.tags), "converts": []}

    @route("GET", _API + "/discussions")
    def _discussions(self, request, repo):
        return {"discussions": [], "count": 0, "start": 0}

    @route("GET HEAD", _WEB + "/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
    def _file(self, request, repo, revision, name):
        self._require_access(request, repo)
        sha = repo.resolve(revision)
        if (data := repo.commits[sha].get(name)) is None:
            raise refusal(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": sha})
        headers = {"ETag": f'"{_etag(name, data)}"', "X-Repo-Commit": sha, "Accept-Ranges": "bytes"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            return Reply(206, data[start:stop], {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})
        return Reply(200, data, headers)

    @route("POST", "/api/repos/create")
    def _create(self, request):
        given = request.json()
        id, kind = f"{given['organization'] or self._user(request)}/{given['name']}", given.get("type") or "model"
        self._require_writer(request, id)
        url = f"{self.url}/{'' if kind == 'model' else kind + 's/'}{id}"
        if self.repo(id, kind):
            return Reply(409, {"error": "You already created this repo", "url": url})
        self.add(id, {".gitattributes": "*.safetensors filter=lfs\n"}, kind=kind, private=_is_private(given))
        return {"url": url}

    @route("PUT", _API + "/settings")
    def _settings(self, request, repo):
        self._require_writer(request, repo.id)
        repo.private = _is_private(request.json())

    @route("GET POST", _API + "/variables")
    def _variables(self, request, repo):
        if request.method == "POST":
            self._require_writer(request, repo.id)
            repo.variables[request.json()["key"]] = request.json()["value"]
        return {key: {"value": value} for key, value in repo.variables.items()}

    @route("POST", "/api/validate-yaml")
    def _validate(self, request):
        return {"errors": [], "warnings": []}

    @route("POST", _API + "/preupload/.+")
    def _preupload(self, request, repo):
        self._require_writer(request, repo.id)
        return {
            "files": [
                {
                    "path": name,
                    "uploadMode": "lfs" if name.endswith(_LFS) else "regular",
                    "shouldIgnore": False,
                    "oid": _etag(name, repo.files[name]) if name in repo.files else None,
                }
                for name in (file["path"] for file in request.json()["files"])
            ]
        }

    @route("POST", _WEB + r"\.git/info/lfs/objects/batch")
    def _batch(self, request, repo):
        self._require_writer(request, repo.id)
        objects = request.json()["objects"]
        for each in (each for each in objects if each["oid"] not in self._uploads):
            each["actions"] = {"upload": {"href": f"{self.url}/lfs/{each['oid']}"}}
        return {"objects": objects}

    @route("PUT", "/lfs/(?P<oid>.+)")
    def _upload(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            raise refusal(400, "The upload is incomplete")
        self._uploads[oid] = request.body

    @route("POST", _API + "/commit/main")
    def _commit(self, request, repo):
        self._require_writer(request, repo.id)
        changes = {}
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, request.body.splitlines())):
            if key == "header" and value.get("parentCommit") not in (None, repo.sha):
                raise refusal(412, "A commit has happened since. Please refresh and try again.")
            if key == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile" and value["oid"] in self._uploads:
                changes[value["path"]] = self._uploads[value["oid"]]
            elif key == "deletedFile" and value["path"] in repo.files:
                changes[value["path"]] = None
            elif key != "header":
                raise refusal(400, f"Cannot apply {key} to {value['path']}")
        sha = repo.commit(changes)
        prefix = "" if repo.kind == "model" else f"{repo.kind}s/"
        return {"commitUrl": f"{self.url}/{prefix}{repo.id}/commit/{sha}", "commitOid": sha}

    @route("POST", _API + "/tag/(?P<revision>.+)")
    def _tag(self, request, repo, revision):
        self._require_writer(request, repo.id)
        if (tag := request.json()["tag"]) in repo.tags:
            raise refusal(409, "Tag reference exists already")
        repo.tags[tag] = repo.resolve(revision)

    @route("POST", "/api/collections")
    def _create_collection(self, request):
        given = request.json()
        self._require_writer(request, given["namespace"])
        slug = f"{given['namespace']}/{re.sub(r'[^a-z0-9]+', '-', given['title'].lower())}-0123456789abcdef01234567"
        if slug in self.collections:
            return Reply(409, {"error": "The collection exists already", "slug": slug})
        usual = {"lastUpdated": _DATE, "position": 0, "theme": "blue", "upvotes": 0, "owner": {}, "items": []}
        return self.collections.setdefault(slug, {**given, **usual, "slug": slug})

    @route("GET", "/api/collections/(?P<slug>[^/]+/[^/]+)")
    def _collection(self, request, slug):
        return self.collections[slug]

    @route("POST", "/api/collections/(?P<slug>[^/]+/[^/]+)/items")
    def _add_item(self, request, slug):
        self._require_writer(request, slug)
        items, item = self.collections[slug]["items"], request.json()["item"]
        if any(each["id"] == item["id"] for each in items):
            raise refusal(409, "The item is in the collection already")
        items.append({**item, "_id": str(len(items)), "position": len(items)})
        return self.collections[slug]

    @route("POST", "/api/jobs/(?P<owner>[^/]+)")
    def _start_job(self, request, owner):
        self._require_writer(request, owner)
        job = {**request.json(), "id": f"{len(self.jobs):024}", "status": {"stage": "RUNNING"}, "createdAt": _DATE}
        job["owner"] = {"id": "0", "name": owner, "type": "user"}
        self.jobs.append(job)
        threading.Thread(target=lambda: job.update(log=self.run_job(job), status={"stage": "COMPLETED"})).start()
        return job

    @route("GET", r"/api/jobs/[^/]+/(?P<number>\d+)/logs")
    def _log(self, request, number):
        lines = self.jobs[int(number)]["log"].splitlines()
        return Reply(200, "".join(f"data: {json.dumps({'data': line})}\n\n" for line in lines).encode())

    @route("GET", r"/api/jobs/[^/]+(?:/(?P<number>\d+))?")
    def _jobs(self, request, number):
        return self.jobs[int(number)] if number else self.jobs


def _is_private(settings):
    return settings.get("visibility") == "private" or bool(settings.get("private"))


def _redirect_clients(old, new):
    """Libraries keep `HfApi` objects, each with the endpoint of the time when it was made."""
    for client in gc.get_referrers(HfApi):
        if type(client) is HfApi and client.endpoint == old:
            client.endpoint = new


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        url, token = urlsplit(self.path), self.headers.get("Authorization", "").removeprefix("Bearer ")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, url.path, parse_qs(url.query), self.headers, body, token or None)
        reply = self.server.hub.answer(request)
        if reply == "drop":
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(reply.body),
            **reply.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            request.sent = len(reply.body)
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def handle(self):
        with suppress(ConnectionError):  # a client that was killed
            super().handle()

    def log_message(self, *_):
        pass
