"""These errors describe what can go wrong between ctxstream and its cluster."""

from ctxstream.processors import CtxstreamError


class ClusterError(CtxstreamError):
    """Kafka failed or refused a request."""


class BrokerUnreachable(ClusterError):
    """No broker answers. Waiting may help."""


class AccessRefused(ClusterError):
    """A certificate, a password, a token or an ACL is wrong."""


class TopicError(ClusterError):
    """A topic is missing or wrongly configured."""


class RecordTooLarge(ClusterError):
    """A record is larger than its topic or the cluster takes."""
