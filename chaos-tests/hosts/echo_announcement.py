"""Hears a member's announcement with python-zeroconf, and repeats it under a second name.

It prints the addresses once they include the expected one, and announces until it is ended.
"""

import queue
import signal
import sys

from zeroconf import IPVersion, ServiceBrowser, ServiceInfo, Zeroconf

SERVICE = "_labfabric._tcp.local."
member, expected = sys.argv[1:]

zeroconf, instances = Zeroconf(ip_version=IPVersion.V4Only), queue.Queue()
ServiceBrowser(zeroconf, SERVICE, handlers=[lambda name, **_: instances.put(name)])
while True:
    heard = zeroconf.get_service_info(SERVICE, instances.get(timeout=60))
    if heard and heard.decoded_properties["member"] == member:
        addresses = heard.parsed_addresses(IPVersion.V4Only)
        if expected in addresses:
            break

twin = ServiceInfo(
    SERVICE,
    f"twin.{SERVICE}",
    port=heard.port,
    properties=heard.properties,
    server="twin.local.",
    parsed_addresses=addresses,
)
zeroconf.register_service(twin)
print("announced", *sorted(addresses), flush=True)
signal.pause()
