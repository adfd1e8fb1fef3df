"""What matters only with several cards, against stand-ins for them."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from dense import check_embedding, check_layer, check_table
from ranks import all_raise, on_ranks, place

from opreg.distributed import peer_access
from opreg.distributed.channel import Channel


@on_ranks(2)
def test_with_stand_ins():
    headers_leave_from_the_card_of_the_tensors()
    every_call_with_tensors_names_them()
    one_sided_needs_atomics_on_every_link()


def headers_leave_from_the_card_of_the_tensors():
    channel = Channel(dist.group.WORLD)
    channel.device_types = ["cuda"]
    assert channel.header_device == torch.device("cuda")
    for near in (torch.device("cuda:3"), torch.ones(1), None, torch.device("cuda")):
        channel.follow(near)
        assert channel.header_device == torch.device("cuda:3")


def every_call_with_tensors_names_them():
    from opreg.distributed.agreement import Call

    named, original = set(), Call.__init__

    def note(self, channel, name, checked=True, near=None):
        with patch.object(channel, "follow") as follow:
            original(self, channel, name, checked, near)
        if follow.called and isinstance(follow.call_args.args[0], torch.Tensor):
            named.add(name)

    with patch.object(Call, "__init__", note):
        check_layer(0, False), check_table(0, False), check_embedding(0, False)
    moe = {"dispatch", "combine", "moe_combine", "dispatch's backward", "combine's backward"}
    assert named == {"write", "fetch", "fetch_grad", *moe}


def one_sided_needs_atomics_on_every_link():
    rank, _ = place()

    def check(cards, index, links):
        def attribute(answer, which, source, target):
            answer._obj.value = which == 3 and (source, target) in links
            return 0

        driver = SimpleNamespace(cuDeviceGetP2PAttribute=attribute)
        with (
            patch.object(peer_access, "_visible_cards", return_value=cards),
            patch("ctypes.CDLL", return_value=driver),
        ):
            peer_access.check_atomics(torch.device("cuda", index), dist.group.WORLD)

    check(["a"], 0, [])  # one card for both
    check(["a", "b"], rank, [(0, 1), (1, 0)])
    check([["a", "b"], ["b", "a"]][rank], 0, [(0, 1)])
    with all_raise(RuntimeError, "rank 1 has none on the card of rank 0"):
        check(["a", "b"], rank, [(0, 1)])
    with all_raise(RuntimeError, "rank 0 cannot see the card of rank 1"):
        check(["ab"[rank]], 0, [])


@pytest.mark.gpu
def test_the_driver_has_no_link_to_a_card_that_is_not_there(card):
    cards = peer_access._visible_cards()
    assert len(set(cards)) == torch.cuda.device_count()
    assert not peer_access._has_atomics(0, len(cards))
