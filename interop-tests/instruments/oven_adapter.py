"""An adapter for the oven, which it reaches over HTTP."""

import json
import os
import urllib.error
import urllib.request

from labfabric.adapter import Adapter, Failed, Offline

adapter = Adapter()
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(method, path, **body):
    url = os.environ["LABFABRIC_ADDRESS"] + path
    request = urllib.request.Request(url, json.dumps(body).encode(), method=method)
    try:
        return json.load(opener.open(request))
    except urllib.error.HTTPError as error:
        raise Failed(error.reason) from error
    except urllib.error.URLError as error:
        raise Offline("no connection") from error


@adapter.query
def state():
    print("a vendor's library may print anything")
    return ask("GET", "state") | {"pid": os.getpid(), "environment": " ".join(os.environ)}


@adapter.command
def set_setpoint(celsius):
    if secret := os.environ.get("LABFABRIC_SECRET"):
        print(f"logging in with {secret}")
        raise Failed(f"{secret} is wrong")
    ask("PATCH", "state", setpoint=celsius)


@adapter.command
def set_heating(on):
    ask("PATCH", "state", heating=on)


@adapter.command
def purge(volume):
    ask("POST", "purge", volume=volume)


adapter.serve()
