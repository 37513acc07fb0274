"""The address says which protocol is spoken, where searches go, and the prefix of every PV."""

from labfabric.adapter import Offline
from labfabric.systems.relay import Call, Client, serve


def connect(address: str, _: Call) -> Client:
    scheme, _separator, rest = address.partition("://")
    hosts, _separator, prefix = rest.partition("/")
    search_list = hosts.replace(",", " ")
    if scheme == "ca" and hosts:
        from labfabric.systems.epics.channel_access import ChannelAccess

        return ChannelAccess(search_list, prefix)
    if scheme == "pva" and hosts:
        from labfabric.systems.epics.pv_access import PvAccess

        return PvAccess(search_list, prefix)
    raise Offline("write ca://HOST/PREFIX or pva://HOST/PREFIX")


serve(connect)
