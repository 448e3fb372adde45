"""Why a file cannot be analysed."""

from tilewire.errors import TilewireError


class TraceError(TilewireError, ValueError):
    """A file cannot be analysed. The message is one line that names the file and the cause."""


class NoKernels(TraceError):
    """Nothing was found. If the file is cut short, that is the likelier cause."""


class UnknownFormat(TraceError):
    """The file is no trace at all."""


class TooLarge(TraceError):
    """The file unpacks to more than a limit allows. If it is in an archive, so does the archive."""


class NeedsOption(TraceError):
    """The file is a trace that can be read in two ways. The message names the option that decides."""
