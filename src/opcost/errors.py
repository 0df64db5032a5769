"""The errors that opcost raises."""


class OpcostError(Exception):
    """The base class of every error that opcost defines."""


class FuseError(OpcostError):
    """A function given to `fuse` holds code that can't become a kernel."""


class CountError(OpcostError, ValueError):
    """A count can't be made as asked: a bad convention or rule, an uncounted operator, or missing values."""


class ReportError(OpcostError, ValueError):
    """A report can't be read, written or shown as asked."""
