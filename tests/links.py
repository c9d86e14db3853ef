"""Hold up one side of the link. On the CPU, which queues no work, a stand-in does."""

import functools

import torch

from memopt.host import link


def stall(monkeypatch, stalled, device):
    """With "copies" each ends as late as it may. With "computation" each starts as soon."""
    beside, add = link._beside, link.add

    def on_a_card(lane, work, device):
        with torch.cuda.stream(link._stream(device, lane) if stalled == "copies" else None):
            torch.cuda._sleep(2_000_000)
        return beside(lane, work, device)

    def added_when_awaited(home, new, scratch, lane):
        old, was = home.clone(), new.clone()
        home.view(torch.uint8).fill_(255)

        def arrive():
            assert torch.equal(new.view(torch.uint8), was.view(torch.uint8)), "it was written"
            add(home.copy_(old), new, scratch, lane)

        return functools.cache(arrive)

    def only_when_awaited(direction, pairs, device):
        pending = [(to.detach(), source.detach(), source.detach().clone()) for to, source in pairs]
        for to, *_ in pending:
            link.in_memory_order(to).view(torch.uint8).fill_(255)  # NaN, in any float

        def arrive():
            while pending:
                to, source, was = pending.pop()
                both = (link.in_memory_order(each).view(torch.uint8) for each in (source, was))
                assert torch.equal(*both), "its source was written while a copy was under way"
                to.data.copy_(source)

        return arrive

    if device.type == "cuda":
        monkeypatch.setattr(link, "_beside", on_a_card)
    elif stalled == "copies":
        monkeypatch.setattr(link, "_start", only_when_awaited)
        monkeypatch.setattr(link, "add", added_when_awaited)
