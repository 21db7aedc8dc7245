"""A dry run goes through a model's code before the real call has, and a trace through a block's. Neither may show."""

import collections
import copy
import functools
import threading

import pytest
import torch
from torch import nn

import kiln
from devkit.meter import relative_error
from devkit.toys import DEVICE, Residual, Stack, counted, last_reason, noise, seeded

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("nothing_cached")]


def both(model):
    model = seeded(model)
    return copy.deepcopy(model), kiln.compile_module(model, options={"sizes": "per-resolution"})


class Counter:
    count = 0

    def __call__(self):
        self.count += 1


class Counting(Residual):
    def __init__(self):
        super().__init__()
        self.counter, self.history = Counter(), []

    def forward(self, x, options, handed):
        handed.append(self.history)
        return super().forward(x), self.counter, options


@pytest.mark.parametrize("way", ["returned", "stored", "passed through"])
def test_what_a_block_hands_to_the_model_is_not_changed(way):
    class Model(Stack):
        def forward(self, x, options):
            for block in self.blocks:
                x, counter, given = block(x, options, handed := [])
                if way == "stored":
                    handed[0].append(1)
                else:
                    (counter if way == "returned" else given["patch"])()
                x = x * (counter.count + given["patch"].count + len(block.history))
            return x

    (plain, model), x = both(Model(Counting(), Counting())), noise(4, 64)
    with counted() as rise:
        assert relative_error(model(x, {"patch": Counter()}), plain(x, {"patch": Counter()})) < 1e-5
    assert rise["graph_calls"] == 2


class Lazy(Residual):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    @functools.cached_property
    def table(self):
        return torch.full((64,), self.gain, device=DEVICE)

    def forward(self, x):
        return super().forward(x) * self.table


class SetsItsBlocks(Stack):
    def forward(self, x):
        for block in self.blocks:
            block.gain = 3.0
            x = block(x)
        return x


class SetsItself(Lazy):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x))
        self.gain = 3.0
        return x * self.table


class SetsForAWhile(Lazy):
    def forward(self, x):
        saved, self.gain = self.gain, 3.0
        try:
            return super().forward(x)
        finally:
            self.gain = saved


class Narrows(Residual):
    def forward(self, x):
        return super().forward(x)[:2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: SetsItsBlocks(Lazy(), Lazy()),
        lambda: SetsItsBlocks(Narrows(), Narrows(), Lazy()),
        lambda: SetsItself(Residual(), Residual()),
        lambda: Stack(SetsForAWhile(), SetsForAWhile()),
    ],
    ids=["an equal block", "another block", "the model", "a changed setting"],
)
def test_a_cached_property_is_not_computed_from_an_old_setting(make):
    (plain, model), x = both(make()), noise(4, 64)
    for _ in range(2):
        with counted() as rise:
            assert relative_error(model(x), plain(x)) < 1e-5
    assert rise["graph_calls"] == len(model.blocks)


def test_a_changed_setting_is_seen_through_a_wrapper():
    class Wrapper:
        def __init__(self, layer):
            self.layer = layer

        def __getattr__(self, name):
            return getattr(object.__getattribute__(self, "layer"), name)

    class Scaling(Residual):
        def forward(self, x, gain):
            saved, self.layer.gain = self.layer.gain, gain
            try:
                return self.layer(x) * self.wrapper.gain
            finally:
                self.layer.gain = saved

    (plain, model), x = both(Stack(Scaling(), Scaling())), noise(4, 64)
    for block in (*plain.blocks, *model.blocks):
        block.layer.gain, block.wrapper = 2.0, Wrapper(block.layer)
    with counted() as rise:
        for gain in (block.layer.gain, 3.0):
            assert relative_error(model(x, gain), plain(x, gain)) < 1e-5
    assert rise["eager_calls"] == 2 and "Wrapper.gain" in last_reason()


def test_a_lock_that_the_model_holds_is_not_waited_for():
    lock = threading.Lock()

    class Locking(Stack):
        def forward(self, x):
            with lock:
                return super().forward(x)

    (plain, model), x = both(Locking(Residual(), Residual())), noise(4, 64)
    # Ends the wait, and the real call then fails to release the lock.
    rescue = threading.Timer(20, lock.release)
    rescue.start()
    try:
        with counted() as rise:
            assert relative_error(model(x), plain(x)) < 1e-5
    finally:
        rescue.cancel()
    assert rise["graph_calls"] == 2


def test_a_switch_of_torchs_stays_as_the_model_has_set_it():
    class Switching(Stack):
        def forward(self, x):
            torch.backends.cuda.enable_flash_sdp(False)
            x = super().forward(x) * (1 + torch.backends.cuda.flash_sdp_enabled())
            torch.backends.cuda.enable_flash_sdp(True)
            return x

    (plain, model), x = both(Switching(Residual(), Residual())), noise(4, 64)
    with counted() as rise:
        assert relative_error(model(x), plain(x)) < 1e-5
    assert rise["graph_calls"] == 2


def test_a_table_that_fills_itself_is_not_filled():
    table = collections.defaultdict(int)

    class Looking(Stack):
        def forward(self, x):
            return super().forward(x) * (1 + len(table) + table["key"])

    (plain, model), x = both(Looking(Residual(), Residual())), noise(4, 64)
    with counted() as rise:
        result = model(x)
        table.clear()
        assert relative_error(result, plain(x)) < 1e-5
    assert rise["graph_calls"] == 2
