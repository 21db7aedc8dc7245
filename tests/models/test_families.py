"""Each family of model gives eager's result, with nearly all of its arithmetic inside graphs."""

import pytest
import torch

from devkit.matrix import wide
from devkit.models import load_case
from devkit.models.checks import assert_matches, compiled, counting
from devkit.models.flops import flops_outside_graphs

# Each of these has operators of its own for the compiler. The others are here for what they do to the tracer.
COMPILED = ["sd15", "flux", "wan", "qwen_image"]
WIDE = ["sdxl", "svd_shallow", "ltx2", "z_image"]
INTERPRETED = ["sd15_inpaint", "sd15_ip2p", "sd3", "flux2", "hunyuan_video", "wan_i2v", "wan_vace"]
FAMILIES = [
    *(pytest.param(name, marks=[] if name == "flux" else pytest.mark.slow) for name in COMPILED),
    *(pytest.param(name, marks=pytest.mark.interpreted) for name in INTERPRETED),
    *wide(*WIDE),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_eager_with_its_flops_in_graphs(host, family, record_property):
    case = load_case(family)
    model = compiled(case.model)
    assert_matches(lambda: case.sample(model), case.sample())

    with counting() as done:
        outside = flops_outside_graphs(lambda: case.sample(model))
    share = 1 - outside / flops_outside_graphs(case.sample)
    record_property("share", share)
    assert share >= 0.95
    assert done.traces == done.compiles == 0


@pytest.mark.interpreted
def test_the_flop_count_sees_attention_and_a_block_that_the_host_runs(host):
    query = torch.ones(1, 2, 8, 4)
    with torch.inference_mode():
        attention = flops_outside_graphs(lambda: torch.nn.functional.scaled_dot_product_attention(query, query, query))
    assert attention == 2 * (2 * 2 * 8 * 8 * 4)

    case = load_case("flux")
    model = compiled(case.model)
    block = case.model.model.diffusion_model.double_blocks[0]
    case.sample(model)
    before = flops_outside_graphs(lambda: case.sample(model))
    block.register_forward_pre_hook(lambda module, args: (module.img_mlp(torch.ones(1, 16, 256)), None)[1])
    assert flops_outside_graphs(lambda: case.sample(model)) == before + 2 * 2 * (2 * 16 * 256 * 1024)


@pytest.mark.interpreted
def test_the_flop_count_sees_into_custom_operators(host):
    quantised = load_case("flux_int8")
    assert flops_outside_graphs(quantised.sample) == flops_outside_graphs(load_case("flux").sample)

    # The fault: the host runs one int8 layer itself, beside the graphs.
    model, block = compiled(quantised.model), quantised.model.model.diffusion_model.single_blocks[0]
    quantised.sample(model)
    before = flops_outside_graphs(lambda: quantised.sample(model))
    block.register_forward_pre_hook(lambda module, args: (module.linear1(torch.ones(1, 16, 256)), None)[1])
    assert flops_outside_graphs(lambda: quantised.sample(model)) == before + 2 * 2 * 16 * block.linear1.weight.numel()


def test_the_flop_count_refuses_an_operator_whose_work_it_cannot_see():
    @torch.library.custom_op("kiln_test::native_product", mutates_args=())
    def product(x: torch.Tensor) -> torch.Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            return x @ x

    with pytest.raises(NotImplementedError, match="native_product"):
        flops_outside_graphs(lambda: product(torch.ones(4, 4)))


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("family", ["ace_step", "anima", "hidream", "chroma"])
def test_a_model_that_kiln_was_not_written_for_gives_eagers_result(host, family, record_property):
    case = load_case(family)
    model = compiled(case.model)
    done = assert_matches(lambda: case.sample(model), case.sample(), whole=False)
    record_property("share", 1 - flops_outside_graphs(lambda: case.sample(model)) / flops_outside_graphs(case.sample))
    record_property("reasons", done.reasons)


@pytest.mark.interpreted
@pytest.mark.parametrize("family", ["sd15", "flux"])
def test_another_checkpoint_of_an_architecture_compiles_nothing(host, family):
    first, second = load_case(family), load_case(family, seed=1)
    assert_matches(lambda: first.sample(compiled(first.model)), first.sample())
    done = assert_matches(lambda: second.sample(compiled(second.model)), second.sample())
    assert done.compiles == done.disk_loads == 0
