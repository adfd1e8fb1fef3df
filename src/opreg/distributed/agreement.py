"""All ranks raise together: the header that goes ahead of a call's payload.

A rank that left a call on its own would strand its peers, or pair its next exchange with their
present one. So a local error is held back until each rank has sent every other a header. Headers
have one size whatever the call, so that even different calls pair up safely.
"""

from __future__ import annotations

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from opreg.core.torch_private import is_transforming
from opreg.distributed.channel import Channel

_ERRORS = (TypeError, ValueError, RuntimeError)  # by status, from 1

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Committed(threading.local):
    channel: Channel | None = None  # on which the peers now expect this thread's payload


_committed = _Committed()


def carries_payload(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a call that sends more after its header. If it fails in between, as for lack of memory,
    the peers would take this rank's next header for the payload. So the rank sends nothing more.
    """

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        _committed.channel = None
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if _committed.channel is not None:
                _committed.channel.failure = f"{type(error).__name__}: {error}"
            raise
        finally:
            _committed.channel = None

    return guarded


def payload_is_sent() -> None:
    """An error from here on leaves the ranks in step."""
    _committed.channel = None


class Call:
    """A `with` block around the local part of a collective call. Leaving it exchanges headers.

    If the block raised on any rank, or the ranks set different `terms`, the same error is raised
    on all of them. Unless `checked`, nothing is exchanged and an error is only this rank's.
    """

    __slots__ = ("channel", "culprit", "exchanges", "extent", "name", "receive", "send", "terms")

    def __init__(
        self, channel: Channel, name: str, checked: bool = True, near: object = None
    ) -> None:
        """`near` is one of the call's tensors, or its device."""
        self.channel = channel
        self.name = name
        self.exchanges = checked and not channel.alone
        if self.exchanges:
            channel.follow(near)
        self.culprit = channel.rank  # whom an error in the block is blamed on
        self.terms: dict[str, object] = {}
        self.send: Sequence[int] | None = None  # a count for each rank
        self.receive: Sequence[int] | None = None  # afterwards, each rank's count for this one
        self.extent = 0  # afterwards, the largest that any rank set

    def __enter__(self) -> Call:
        _committed.channel = None
        if self.channel.failure:
            raise RuntimeError(
                f"{self.name}: this rank is out of step with its group, since an earlier call "
                f"failed half way ({self.channel.failure}). Make a new process group."
            )
        if self.exchanges:
            self.channel.calls += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            if error is None and not self.channel.alone and is_transforming():
                error = RuntimeError("torch.func and forward-mode autograd do not cross ranks")
            if self.exchanges:
                self._exchange_headers(error)
            elif isinstance(error, _ERRORS) and type(error) in _ERRORS:
                raise type(error)(self._blame(error)).with_traceback(error.__traceback__) from None
            if error is None and not self.channel.alone:
                _committed.channel = self.channel

    def _blame(self, error: Exception) -> str:
        cause = str(error) if type(error) in _ERRORS else f"{type(error).__name__}: {error}"
        return f"{self.name}: {self.channel.name_rank(self.culprit)}: {cause}"

    def _exchange_headers(self, error: Exception | None) -> None:
        channel = self.channel
        terms = {"the call": self.name, **self.terms, "the call's number": channel.calls}
        texts = {name: str(value) for name, value in terms.items()}
        digest = hashlib.blake2b(json.dumps(texts).encode(), digest_size=7).digest()
        fingerprint = int.from_bytes(digest, "little")
        status = 0 if error is None else _status_of(error)
        counts = [0] * channel.ranks if status or self.send is None else self.send
        headers = [(status, fingerprint, self.extent, count) for count in counts]
        arrived = channel.exchange(torch.tensor(headers, device=channel.header_device))
        statuses, fingerprints, extents, receive = arrived.T.tolist()
        if any(statuses) or len(set(fingerprints)) > 1:
            raise self._verdict(statuses, texts, error) from error
        self.extent = max(extents)
        if self.send is not None:
            self.receive = receive

    def _verdict(
        self, statuses: list[int], terms: dict[str, str], error: Exception | None
    ) -> Exception:
        channel = self.channel
        reports = _share(channel, [error and self._blame(error), terms, channel.calls])
        messages, all_terms, numbers = zip(*reports)
        channel.calls = max(numbers)
        if any(statuses):
            kind = _ERRORS[next(filter(None, statuses)) - 1]
            return kind("\n".join(filter(None, messages)))
        return ValueError(_disagreement(channel, all_terms))


def _status_of(error: Exception) -> int:
    kinds = (status for status, kind in enumerate(_ERRORS, 1) if isinstance(error, kind))
    return next(kinds, len(_ERRORS))


def _share(channel: Channel, report: object) -> list[Any]:
    """Every rank's `report`."""
    data, device = list(json.dumps(report).encode()), channel.header_device
    send = [len(data)] * channel.ranks
    receive = channel.exchange(torch.tensor(send, device=device)).tolist()
    copies = torch.tensor(data, dtype=torch.uint8, device=device).repeat(channel.ranks)
    arrived = channel.exchange(copies, send, receive).cpu()
    return [json.loads(bytes(part.tolist())) for part in arrived.split(receive)]


def _disagreement(channel: Channel, all_terms: Sequence[dict[str, str]]) -> str:
    name = next(n for n in all_terms[0] if len({terms.get(n) for terms in all_terms}) > 1)
    values = [terms.get(name) for terms in all_terms]
    usual = Counter(values).most_common(1)[0][0]
    witness = values.index(usual)
    odd = [f"{v} on {channel.name_rank(rank)}" for rank, v in enumerate(values) if v != usual]
    return (
        f"{all_terms[witness]['the call']}: the ranks disagree: {name} is {', '.join(odd)}, "
        f"but {usual} on {channel.name_rank(witness)}"
    )
