"""`oidc-provider`, a facility that trusts it, and people who sign in."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from html import unescape
from pathlib import Path
from typing import Any, TypeVar

#: Only a failing test waits this long.
PATIENCE_S = 60
#: The `recheck_s` of c1 and c2. c3 has the default, so that tests which are not about time have plenty.
RECHECK_S = 6
REGISTER = "mhs://demo/b1/register"
T = TypeVar("T")


def eventually(probe: Callable[[], T]) -> T:
    """The probe's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def new_id() -> str:
    return "0" + "".join(secrets.choice("0123456789ABCDEFGHJKMNPQRSTVWXYZ") for _ in range(25))


def http(url: str, body: Any = None, token: str | None = None) -> tuple[int, Any, Any]:
    """The status, the headers and the JSON of the answer."""
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(url, data, headers), timeout=PATIENCE_S)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, json.load(response)


def node_script(name: str, folder: Path) -> list[str]:
    """Node looks for packages beside a script."""
    folder.mkdir(exist_ok=True)
    (folder / "node_modules").symlink_to(os.environ["MCP_NODE_MODULES"])
    (folder / name).write_text(Path(__file__).with_name(name).read_text())
    return ["node", str(folder / name)]


class Refused(Exception):
    def __init__(self, status: int, error: dict[str, Any]) -> None:
        super().__init__(status, error)
        self.status, self.code = status, error["mhs_code"]
        self.reason = error.get("details", {}).get("reason")


def refusal(act: Callable[[], object]) -> Refused | None:
    try:
        act()
    except Refused as refused:
        return refused
    return None


class Caller:
    def __init__(self, url: str, token: str | None) -> None:
        self.url, self.token = url, token

    def at(self, url: str) -> "Caller":
        return Caller(url, self.token)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        status, _, answer = http(self.url + path, body, self.token)
        if "error" in answer:
            raise Refused(status, answer["error"]["data"])
        return answer

    def call(self, method: str, /, **params: Any) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.post("/mhs/v1/rpc", request)["result"]

    def tool(self, name: str, /, **arguments: Any) -> Any:
        params = {"name": name, "arguments": arguments}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return self.post("/mcp", request)["result"]

    def step(self, step: str, /, **fields: Any) -> Any:
        return self.post("/mhs/v1/sign-in", {"step": step, **fields})

    def principal(self) -> dict[str, Any]:
        return self.call("mhs.hello")["x-fabric"]["principal"]

    def session(self, device: str = REGISTER) -> str:
        return self.call("mhs.session.open", device_ids=[device])["session_id"]

    def write(self, session: str, label: str) -> dict[str, Any]:
        params = {"resource_id": "main", "patch": {"label": label}, "deadline_ms": 60_000}
        return self.call("mhs.resource.write", session_id=session, command_id=new_id(), **params)


class _StayAtProvider(urllib.request.HTTPRedirectHandler):
    def __init__(self, issuer: str) -> None:
        self.issuer = issuer

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        is_own = arguments[-1].startswith(f"{self.issuer}/")
        return super().redirect_request(*arguments) if is_own else None


class Provider:
    def __init__(self, issuer: str) -> None:
        self.issuer = issuer

    @classmethod
    @contextlib.contextmanager
    def start(cls, folder: Path) -> Iterator["Provider"]:
        argv = node_script("provider.mjs", folder)
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
            try:
                line = next(line for line in process.stdout if line.startswith("issuer "))
                yield cls(line.split()[1])
            finally:
                process.kill()

    def control(self, name: str, /, **body: Any) -> Any:
        return http(f"{self.issuer}/test/{name}", body)[2]

    def new_account(self, *groups: str) -> str:
        login = f"user-{secrets.token_hex(3)}"
        self.control("account", login=login, groups=groups)
        return login

    @contextlib.contextmanager
    def hanging(self) -> Iterator[None]:
        self.control("set", hangs=True)
        try:
            yield
        finally:
            self.control("set", hangs=False)

    def browse(self, url: str, login: str, **more: str) -> str | None:
        """Sends each form that comes, in a new browser. Gives the code that it is sent back with."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPCookieProcessor(),
            _StayAtProvider(self.issuer),
        )
        data = None
        for _ in range(8):
            try:
                with opener.open(url, data, PATIENCE_S) as response:
                    url, page = response.url, response.read().decode()
            except urllib.error.HTTPError as sent_back:
                with sent_back:
                    assert sent_back.status == 303, sent_back.read()
                    query = urllib.parse.urlsplit(sent_back.headers["Location"]).query
                return urllib.parse.parse_qs(query)["code"][0]
            if "<form" not in page or (more and data and b"login=" in data):
                return None
            fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))
            fields |= {"login": login, **more} if 'name="login"' in page else {}
            data = urllib.parse.urlencode(fields).encode()
            if action := re.search(r'action="([^"]+)"', page):
                url = urllib.parse.urljoin(url, unescape(action[1]))
        raise AssertionError(f"the provider's pages do not end: {page}")

    def access_token(self, login: str, audience: str, /, key: str = "first", **changes: Any) -> str:
        """As the provider would issue it to a host, but for `changes`."""
        now, groups = int(time.time()), self.control("account", login=login)["groups"]
        header = {"alg": changes.pop("alg", "RS256"), "kid": changes.pop("kid", key)}
        claims = {"iss": self.issuer, "sub": login, "aud": audience, "client_id": "host"}
        claims |= {"iat": now, "exp": now + 3600, "jti": secrets.token_hex(4), "groups": groups}
        return self.control("sign", header=header, claims=claims | changes, key=key)


class Lab:
    """Three members and a bench. `lab` may sign in, `optics` may use b1, and `admins` are operators."""

    def __init__(self, folder: Path, provider: Provider) -> None:
        self.folder, self.provider = folder, provider
        self.layout = json.loads((folder / "facility.json").read_text())
        self.members = self.layout["controls"]
        self.urls = [member["url"] for member in self.members]
        self.url, self.audience = self.urls[2], f"{self.urls[2]}/mcp"
        self.operator = self.holder("operator")
        self.restarted: list[subprocess.Popen[bytes]] = []

    @classmethod
    @contextlib.contextmanager
    def up(cls, folder: Path, provider: Provider) -> Iterator["Lab"]:
        argv = [
            os.environ["LABFABRIC"],
            "up",
            "--json",
            "--port=0",
            f"--dir={folder}",
            "--benches=1",
        ]
        with contextlib.ExitStack() as stack:
            up = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            stack.enter_context(up)
            stack.callback(up.terminate)
            assert b"mhs_ready" in up.stdout.readline()
            lab = cls(folder, provider)
            stack.callback(lab.end_restarted)
            lab.grant("group:optics", "b1/*")
            lab.grant("group:admins", "*")
            (folder / "client.secret").write_text("the-client-secret\n")
            for member, recheck_s in zip(lab.members, [RECHECK_S, RECHECK_S, 300], strict=True):
                with open(member["argv"][-1], "a") as file:
                    file.write(lab.table(recheck_s))
            lab.restart(*lab.members)
            yield lab

    def table(self, recheck_s: int) -> str:
        return f"""
            [sign_in]
            issuer = "{self.provider.issuer}"
            client_id = "labfabric"
            client_secret_file = "../client.secret"
            users = ["lab"]
            operators = ["admins"]
            recheck_s = {recheck_s}
            mcp_audiences = ["{self.audience}"]
            """

    def holder(self, role: str) -> Caller:
        return Caller(self.url, Path(self.layout["token_files"][role]).read_text().strip())

    def grant(self, principal: str, device: str, effect: str = "allow") -> dict[str, Any]:
        rule = {"device": device, "capability": "*", "ops": ["read", "write", "invoke"]}
        name = secrets.token_hex(4)
        return self.operator.call(
            "x-fabric.grants.add", id=name, principal=principal, effect=effect, **rule
        )

    def restart(self, *members: dict[str, Any]) -> None:
        for member in members:
            os.kill(member["pid"], signal.SIGKILL)
        for member in members:
            eventually(lambda url=member["url"]: not self.listens(url))
            with Path(member["dir"], "log").open("ab") as log:
                self.restarted.append(subprocess.Popen(member["argv"], stdout=log, stderr=log))
            member["pid"] = self.restarted[-1].pid
        eventually(self.is_whole)

    def end_restarted(self) -> None:
        for process in self.restarted:
            process.kill()
            process.wait()

    def listens(self, url: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(http(f"{url}/.well-known/mhs.json"))
        return False

    def is_whole(self) -> bool:
        with contextlib.suppress(OSError, Refused):
            for operator in map(self.operator.at, self.urls):
                if operator.write(operator.session(), "ready")["status"] != "completed":
                    return False
            return True
        return False

    def sign_in(
        self, login: str, url: str | None = None, held: str | None = None, *, fresh: bool = False
    ) -> Caller:
        """As the console does it."""
        caller, back = Caller(url or self.url, held), {"redirect_uri": f"{self.url}/"}
        begun = caller.step("authorize", fresh=fresh, **back)
        code = self.provider.browse(begun["url"], login)
        done = caller.step("redeem", code=code, verifier=begun["verifier"], **back)
        return Caller(caller.url, done["token"])

    def acts_of(self, principal: str, name: str) -> list[dict[str, Any]]:
        """The facility's own receipts of one class, such as `signed_in`."""
        wanted = {"principal": principal, "capability_id": f"x-cap.labfabric.{name}.v1"}
        return self.operator.call("x-fabric.evidence.search", **wanted)["receipts"]

    def reset(self) -> None:
        session = self.operator.session()
        receipt = self.operator.call("mhs.safety.reset", session_id=session, deadline_ms=60_000)
        assert receipt["status"] == "completed", receipt


class Terminal:
    """A user's shell, with a home of its own and no settings."""

    def __init__(self, home: Path, provider: Provider) -> None:
        self.provider, self.file = provider, home / ".config/labfabric/login.json"
        self.environment = {"HOME": str(home), "PATH": os.environ["PATH"]}

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv = [os.environ["LABFABRIC"], *arguments]
        return subprocess.Popen(argv, env=self.environment, text=True, **pipes)

    def run(self, *arguments: str, login: str | None = None, **more: str) -> tuple[int, str]:
        """With `login`, that account opens the link that the command prints."""
        with self.start(*arguments) as process:
            try:
                if login:
                    link = next(line for line in process.stderr if line.startswith("Open "))
                    self.provider.browse(link.split()[1], login, **more)
                out, err = process.communicate(timeout=PATIENCE_S)
            finally:
                process.kill()
        return process.returncode, out if process.returncode == 0 else out + err

    def json(self, *arguments: str, login: str | None = None) -> Any:
        code, said = self.run(*arguments, "--json", login=login)
        assert code == 0, said
        return json.loads(said)
