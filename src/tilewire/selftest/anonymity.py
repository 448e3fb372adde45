"""Taking the names of machines and users out of a message, so that a report can be published."""

import getpass
import os
import re
import socket
from contextlib import suppress

from tilewire._launchers import launched

_ADDRESS = r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f:]*:[0-9a-f:]+\]"
_FOLDERS = r"(?<![\w/])/(?!proc/)(?:[^\s/'\"]+/)+"
_HOST_AND_PORT = r"(?<=\[)[\w.-]+(?=\]:\d)"  # as gloo and torch's store name a peer


def anonymous(message: str) -> str:
    process, host = launched(), socket.gethostname()
    names = {host, host.partition(".")[0], process and process.host, os.environ.get("SLURMD_NODENAME")}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    words = [rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])" for name in filter(None, names)]
    hidden = "|".join([_ADDRESS, _HOST_AND_PORT, *sorted(words, key=len, reverse=True)])
    return re.sub(hidden, "<hidden>", re.sub(_FOLDERS, ".../", message))
