"""The string formats that are enforced. Any other is only an annotation.

Each pattern matches valid strings only, and may leave out exotic ones, such as leap seconds.
"""

from functools import cache

from xllm.frontend.text.json_schema.limits import Budget
from xllm.frontend.text.json_schema.patterns import parse_pattern
from xllm.frontend.text.json_schema.regular import Regex

_HEX = "[0-9a-fA-F]"

_YEAR = r"(000[1-9]|00[1-9]\d|0[1-9]\d\d|[1-9]\d{3})"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"

_N = r"\d{1,9}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAYS = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _ipv4_network(prefix: int) -> str:
    """An address whose host bits are zero."""
    whole, bits = divmod(prefix, 8)
    partial = "(" + "|".join(map(str, range(0, 256, 256 >> bits))) + ")"
    octets = [*[_OCTET] * whole, partial, "0", "0", "0"][:4]
    return r"\.".join(octets) + f"/{prefix}"


def _ipv6_network(groups: int) -> str:
    """An address with this many groups, and a prefix that is at least as long."""
    prefixes = "|".join(map(str, range(16 * groups, 129)))
    return f"{_groups(groups)}::/({prefixes})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_SHORTENED = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{_SHORTENED})"
_IPV4_INTERFACE = rf"{_IPV4}(/(3[0-2]|[12]?\d))?"
_IPV6_INTERFACE = rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"
_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join(map(_ipv6_network, range(8)))

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"


def _uri_char(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//({_uri_char(':')}*@)?(\[{_IPV6}\]|{_uri_char('')}*)(:\d*)?(/{_uri_char(':@/')}*)?"
_QUERY = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_PATH = f"/?({_uri_char(':@')}{_uri_char(':@/')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|{_PATH}){_QUERY}"
_RELATIVE = f"({_AUTHORITY}|(?!/{{2}}){_uri_char('@')}*(/{_uri_char(':@/')}*)?){_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"

# Regular expressions nest, so this one describes those with at most two levels of groups.
_RANGE = r"(a-z|A-Z|0-9|1-9|a-f|A-F|[\w .,:;@#%+*/?!=$()]|\\[dwsnt.\\\]\[-])"
_SYMBOL = rf"([^\\^$*+?()\[\]{{}}|]|\\[dwsDWSnrt^$.*+?()\[\]{{}}|/\\-]|\[\^?{_RANGE}+-?\])"
_TIMES = r"(([*+?]|\{\d{1,3},?\}|\{[01],[1-9]\d?\}|\{\d,[1-9]\d\})\??)?"


def _expression(depth: int) -> str:
    group = rf"|\((\?:)?{_expression(depth - 1)}\)" if depth else ""
    return rf"(({_SYMBOL}{group}){_TIMES}|[|^$]|\\b)*"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": f"(?!.*--){_HOSTNAME}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "iri-reference": f"{_URI}|{_RELATIVE}",
    "uri-template": r"([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?[a-zA-Z]\w*(,[a-zA-Z]\w*)*\})*",
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][1-9]*0?)(#|{_POINTER})",
    "regex": _expression(2),
    # Those that pydantic adds, and checks when it reads the answer.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?",
}


def format_regex(name: str) -> Regex | None:
    return _parse(name) if name in _PATTERNS else None


@cache
def _parse(name: str) -> Regex:
    return parse_pattern(f"^({_PATTERNS[name]})$", Budget())
