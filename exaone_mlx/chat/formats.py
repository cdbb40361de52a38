"""JSON Schema's formats as patterns, for strings that are written bare."""

MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
MULTIPLE_OF_FOUR = r"(0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = rf"([0-9]{{2}}{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)"
DATE = rf"([0-9]{{4}}-({MONTH_AND_DAY})|{LEAP_YEAR}-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
DAYS = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
HOURS = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
HOST_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
HOST = rf"{HOST_LABEL}(\.{HOST_LABEL})*"
MAILBOX_WORD = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
URI_TEXT = r"([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})"


def _ipv6() -> str:
    """Eight groups, or at most seven around a "::"."""

    def groups(fewest: int, most: int) -> str:
        return rf"([0-9A-Fa-f]{{1,4}}(:[0-9A-Fa-f]{{1,4}}){{{fewest - 1},{most - 1}}})"

    shortened = [f"{groups(before, before)}::{groups(1, 7 - before)}?" for before in range(1, 7)]
    return "|".join([groups(8, 8), f"::{groups(1, 7)}?", *shortened, f"{groups(7, 7)}::"])


# JSON Schema makes any format a mere note to the reader. These are enforced all the same.
FORMATS = {
    "duration": rf"P([0-9]+W|{DAYS}({HOURS})?|{HOURS})",
    "email": rf"{MAILBOX_WORD}(\.{MAILBOX_WORD})*@{HOST}",
    "hostname": HOST,
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{URI_TEXT}+(#{URI_TEXT}*)?",
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": r"(?i:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})",
}
