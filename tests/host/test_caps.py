"""What a cap keeps where, and what happens when it cannot be met or a step fails."""

import copy
import io
import weakref
from unittest import mock

import pytest
import torch
from compare import assert_planned, step_names
from host.capped import (
    CAP,
    DEVICE,
    WIDTH,
    Tied,
    assert_like_resident,
    batch,
    capped,
    network,
    on_host,
    train,
)
from memory import weights_freed_at_once
from torch import optim
from torch.utils.checkpoint import checkpoint

import memopt
from memopt import cuda_driver, host_memory
from memopt.driver import planned
from memopt.host import blocks


def assert_untouched(model):
    assert not on_host(model)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_with_room_enough_nothing_streams():
    ours = assert_like_resident(lambda m: train(m, optim.AdamW(m.parameters())), memory=8 * CAP)
    placement = memopt.status(ours).placement
    assert not on_host(ours) and "fetch" not in step_names(ours)
    assert sum(placement.host) == placement.uploaded_bytes == 0


def test_more_room_keeps_more_on_the_card_and_status_says_what():
    placements = []
    for memory in (CAP, 3 * CAP):
        model = capped(network(), memory)
        train(model, optim.AdamW(model.parameters()), [0])
        placements.append(found := memopt.status(model).placement)
        away = sum(each.nbytes for each in model.parameters() if blocks.on_host(each))
        assert found.host[:3] == (away, away, 2 * away) and sum(found.card) <= memory
        assert found.downloaded_bytes == 4 * away + found.host.activations < found.uploaded_bytes
    assert 0 < placements[1].host.weights < 0.8 * placements[0].host.weights
    assert "bound by" in str(found)


def test_weights_that_fit_stream_once_a_step_needs_their_room():
    def scenario(model):
        with torch.no_grad():
            numbers = [model.eval()(batch(0)).item()]
        was_resident.append(not on_host(model))
        return numbers + train(model.train(), optim.AdamW(model.parameters(), eps=1e-5), [0])

    was_resident = []
    assert on_host(assert_like_resident(scenario, network().eval(), 2 * CAP)) and all(was_resident)


def test_a_weight_that_runs_outside_every_plan_is_the_first_to_stay():
    class Headed(Tied):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(*self.layers[1:])

    model = capped(network(Headed).requires_grad_(False), CAP * 5 // 6)
    with torch.inference_mode():
        model.layers[0](model.body(torch.ones(2, WIDTH, device=DEVICE)))
    assert on_host(model) and not {"layers.0.weight", "table.weight"} & set(on_host(model))


def test_the_smallest_cap_that_an_error_names_is_enough():
    model, example = network(), batch(0, WIDTH)
    with pytest.raises(memopt.BudgetError, match=r"memory cap .* needs at least") as caught:
        capped(model, CAP // 8, example_inputs=example)
    assert_untouched(model)
    with pytest.raises(memopt.BudgetError, match="weights alone"):
        capped(model, CAP // 8)
    with pytest.raises(memopt.BudgetError):
        capped(model, int(0.7 * caught.value.minimum_bytes), example_inputs=example)
    capped(model, caught.value.minimum_bytes, example_inputs=example)(example).backward()
    assert_planned(model)


def test_a_batch_that_is_too_large_is_refused_and_the_next_one_runs():
    def scenario(model):
        if on_host(model):
            with pytest.raises(memopt.BudgetError):
                model(huge)
        return train(model, optim.SGD(model.parameters(), 0.1), [0])

    huge = batch(0, 1)[:1].expand(200 * WIDTH)
    assert_like_resident(scenario)


class Logits(Tied):
    """Its idle layers take whatever room is left."""

    def forward(self, ids):
        return self.layers[0](self.table(ids)).half().repeat(1, 32)


def test_a_loss_outside_the_model_has_room_as_batches_grow():
    def scenario(model):
        optimizer, numbers = optim.SGD(model.parameters(), 0.1), []
        for rows in (WIDTH // 32, WIDTH // 4):
            ids = batch(0, rows)
            logits = model(ids)
            (loss := torch.nn.functional.cross_entropy(logits.float(), ids.roll(1))).backward()
            optimizer.step()
            optimizer.zero_grad()
            numbers.append(loss.item())
        return numbers

    start = network(Logits, depth=48).requires_grad_(False)
    start.layers[0].bias.requires_grad_()
    assert_planned(assert_like_resident(scenario, start, 2 * CAP))


def test_a_loss_that_cannot_fit_is_named():
    with pytest.raises(memopt.BudgetError, match=r"the loss, .* outside the model"):
        capped(network(Logits, depth=1), example_inputs=batch(0, WIDTH))


def test_a_smaller_batch_runs_after_a_loss_that_could_not_fit():
    model = capped(network(Logits, depth=1))
    model(batch(0, WIDTH // 32)).float().mean().backward()
    with pytest.raises(memopt.BudgetError, match="the loss"):
        model(batch(0, WIDTH))
    for rows in (WIDTH // 32, WIDTH // 16):
        model(batch(0, rows)).float().mean().backward()
    assert_planned(model)


def test_too_little_host_memory_is_an_error_before_anything_moves(monkeypatch):
    monkeypatch.setattr(host_memory, "available", lambda: CAP // 4)
    with pytest.raises(MemoryError, match=r"\(\d+ bytes\) more of the host's memory"):
        capped(model := network())
    assert_untouched(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "8GiB", "budget": 0.5, "device": "cpu"}, "not both"),
        ({"memory": 0.5, "device": "cpu"}, "memory must be"),
        ({"memory": "8GiB"}, 'add device="cuda"'),
        ({"memory": "8GiB", "device": "gpu"}, "device='gpu' cannot be used"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        memopt.optimize(torch.nn.Linear(2, 2), **options)


@pytest.mark.parametrize("write", ["data", "optimizer"])
def test_a_weight_that_changes_before_backward_is_an_error(write):
    model = capped(network())
    optimizer = optim.AdamW(model.parameters(), fused=True)
    model(batch(0)).backward()
    loss = model(batch(1))
    model.layers[3].weight.data.mul_(2) if write == "data" else optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_so_is_a_buffer_that_backward_recomputes_from():
    model = network()
    model.register_buffer("scale", torch.ones(100, WIDTH))

    def stack(layers, x):
        x = checkpoint(lambda x: (x * model.scale).sin(), x, use_reentrant=False)
        return Tied.stack(layers, x)

    model.stack = stack
    loss = capped(model)(batch(0, rows=100))
    model.scale.data.add_(1)
    with pytest.raises(RuntimeError, match="recomputes part of forward"):
        loss.backward()


@pytest.mark.parametrize("during", ["backward", "step", "unknown step"])
def test_after_ctrl_c_the_job_is_whole_and_goes_on(during):
    class Own(optim.SGD):
        pass

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    def scenario(model):
        optimizer = (Own if during == "unknown step" else optim.SGD)(model.parameters(), 0.1, 0.9)
        numbers = train(model, optimizer, [0])
        with pytest.raises(KeyboardInterrupt), mock.patch("torch.optim.sgd.sgd", interrupt):
            hooks = [model.layers[2].bias.register_hook(interrupt)] if during == "backward" else []
            train(model, optimizer, [1])
        for each in hooks:
            each.remove()
        optimizer.zero_grad(set_to_none=False)
        return numbers + train(model, optimizer, [2])

    assert_planned(assert_like_resident(scenario))


def test_restore_leaves_an_ordinary_model_where_it_came_from():
    model = capped(network())
    optimizer = optim.AdamW(model.parameters())
    train(model, optimizer, [0])
    before = {name: each.cpu().clone() for name, each in model.state_dict().items()}
    memopt.restore(model)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    state = [each["exp_avg"] for each in optimizer.state.values()]
    assert not any(blocks.on_host(each) or each.is_cuda for each in (*model.parameters(), *state))
    model(batch(0).cpu()).backward()
    assert not any(blocks.on_host(each.grad) for each in model.parameters())


def test_a_saved_or_copied_model_keeps_its_cap():
    model, file = capped(network()), io.BytesIO()
    torch.save(model, file)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert other(batch(0)).item() == pytest.approx(model(batch(0)).item())
        assert on_host(other)


def test_a_deleted_model_gives_its_host_memory_back(monkeypatch):
    monkeypatch.setattr(blocks, "_jobs", weakref.WeakSet())
    model = capped(network())
    model(batch(0)).backward()
    with weights_freed_at_once([*model.parameters()]):
        del model
    assert not any(blocks._idle.values())


def test_a_default_plan_that_would_not_fit_the_card_gives_way(monkeypatch):
    example = batch(0, 8 * WIDTH)
    usual = memopt.status(memopt.optimize(network().to(DEVICE), example_inputs=example)).plans[-1]
    monkeypatch.setattr(planned, "free_bytes", lambda device: int(0.9 * usual.peak_bytes))
    tight = memopt.status(memopt.optimize(network().to(DEVICE), example_inputs=example)).plans[-1]
    assert tight.peak_bytes <= 0.9 * usual.peak_bytes


@pytest.mark.gpu
def test_auto_takes_what_is_free_and_the_allocator_is_left_as_it_was():
    model = memopt.optimize(network(), memory="auto", device="cuda")
    train(model, optim.AdamW(model.parameters()), [0])
    assert not on_host(model) and torch.cuda.get_per_process_memory_fraction() == 1
    train(model := capped(network()), optim.AdamW(model.parameters()), [0])
    assert torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.gpu
def test_where_pinning_is_refused_it_goes_on_with_one_warning(monkeypatch):
    blocks.release_idle()
    monkeypatch.setattr(cuda_driver, "pin", mock.Mock(side_effect=cuda_driver.DriverError))
    with pytest.warns(memopt.MemoptWarning, match="refuses to pin") as caught:
        assert_like_resident(lambda m: train(m, optim.SGD(m.parameters(), 0.1), [0]))
    assert sum("refuses to pin" in str(each.message) for each in caught) == 1
