"""The errors that opcost raises."""


class OpcostError(Exception):
    """The base of every error of opcost's own."""


class FuseError(OpcostError):
    """A function holds code that can't become one kernel."""


class CountError(OpcostError, ValueError):
    """A count can't be made as asked: a bad convention or rule, an uncounted operator, or missing values."""


class ReportError(OpcostError, ValueError):
    """A report can't be read, written or shown as asked."""
