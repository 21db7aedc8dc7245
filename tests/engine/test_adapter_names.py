"""A trace serves under a LoRA's new name only if no other code has named one."""

import pytest

import kiln
from devkit.meter import relative_error
from devkit.toys import Residual, Stack, counted, noise, seeded

pytestmark = pytest.mark.interpreted


class AsksFirst(Residual):
    def forward(self, x):
        x = x * self.tables[0]["a"]
        return super().forward(x)


class AsksAfterwards(Residual):
    def forward(self, x):
        return super().forward(x) * self.tables[1]["a"].weight.sum()


@pytest.mark.parametrize("kind", [AsksFirst, AsksAfterwards])
def test_a_name_is_not_exchanged_in_a_table_that_other_code_holds(kind):
    from peft import LoraConfig, inject_adapter_in_model

    model, x = seeded(Stack(kind(), kind())), noise(4, 64)
    fast = kiln.compile_module(model)
    for name, alpha in (("a", 2), ("b", 6)):
        config = LoraConfig(r=2, lora_alpha=alpha, target_modules=["layer"], init_lora_weights=False)
        inject_adapter_in_model(config, model, name)
    for name in "ab":
        for block in model.blocks:
            block.layer.set_adapter(name)
            block.tables = [block.layer.scaling] if kind is AsksFirst else {1: block.layer.lora_A}
        model.eval().requires_grad_(False)
        with counted() as rise:
            assert relative_error(fast(x), model.forward(x)) < 1e-5
        assert rise["graph_calls"] == 2
