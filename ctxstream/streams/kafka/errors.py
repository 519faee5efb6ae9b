"""What can go wrong between ctxstream and its cluster.

CtxstreamError
└── ClusterError
    ├── BrokerUnreachable   no broker answers; waiting may help
    ├── AccessRefused       a certificate, a password or an ACL is wrong
    └── TopicError          a topic is missing or unfit
"""

from ctxstream.processors.errors import CtxstreamError


class ClusterError(CtxstreamError):
    pass


class BrokerUnreachable(ClusterError):
    pass


class AccessRefused(ClusterError):
    pass


class TopicError(ClusterError):
    pass
